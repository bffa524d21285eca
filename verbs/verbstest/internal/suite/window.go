package suite

import (
	"github.com/rdmareactor/rdmareactor/verbs"
)

var windowCases = []Case{
	{"LendsItsRange", withWindow(windowLendsItsRange)},
	{"RefusesBeforeItsStart", withWindow(func(l *loan) { l.refuses(l.borrower, l.write(-1-l.slack(loanOffset))) })},
	{"RefusesPastItsEnd", withWindow(func(l *loan) {
		l.refuses(l.borrower, l.write(loanLength-slot+1+l.slack(loanRegion-loanOffset-loanLength)))
	})},
	{"RefusesAMissingRight", withWindow(windowRefusesAMissingRight)},
	{"RefusesAnotherQP", withWindow(func(l *loan) {
		stranger, _ := l.pair()
		l.refuses(stranger, l.write(0))
	})},
	{"RefusesAfterInvalidation", withWindow(func(l *loan) {
		l.invalidate()
		l.refuses(l.borrower, l.write(0))
	})},
	{"RefusesAfterClose", withWindow(func(l *loan) {
		l.window.close()
		l.refuses(l.borrower, l.write(0))
	})},
	{"RefusesAStaleKey", withWindow(windowRefusesAStaleKey)},
	{"MustBeInvalidatedBeforeRebinding", withWindow(windowMustBeInvalidated)},
	{"HoldsItsRegion", withWindow(windowHoldsItsRegion)},
	{"SendInvalidate", sendInvalidate},
}

const loanOffset, loanLength, loanRegion = 100, 200, 400

// loan is a window that the server has bound for the client.
type loan struct {
	*world
	borrower, owner *endpoint
	region, local   *region
	window          *resource
	binding         verbs.Binding
	key             uint32
}

func withWindow(check func(*loan)) func(*world) {
	return func(w *world) {
		window, err := tryResult(w.server, "AllocWindow", w.server.pd.AllocWindow)
		if !w.supported("AllocWindow", w.can.Windows, err) {
			return
		}
		l := &loan{world: w, window: w.server.own(stageWindow, "Window.Close", window.Close), key: read(w.server, window.Key)}
		l.borrower, l.owner = w.pair()
		w.carries(l.borrower, l.owner, 1)
		l.region = w.server.register(pattern(loanRegion, 1), verbs.LocalWrite|verbs.BindWindows)
		l.local = w.client.register(pattern(loanLength, 2), w.sinkAccess())
		l.binding = verbs.Binding{Window: window, Region: l.region.mr, Offset: loanOffset, Length: loanLength, Access: remoteRights}
		l.owner.perform(l.bind())
		check(l)
	}
}

// bind makes a request that binds the window under its next key.
func (l *loan) bind() verbs.SendRequest {
	l.key = l.key&^0xff | (l.key+1)&0xff
	binding := l.binding
	return verbs.SendRequest{ID: 71, Op: verbs.OpBind, Flags: verbs.Signalled, Key: l.key, Bind: &binding}
}

func (l *loan) invalidate() {
	l.Helper()
	l.owner.perform(verbs.SendRequest{ID: 72, Op: verbs.OpInvalidate, Flags: verbs.Signalled, Key: l.key})
}

func (l *loan) access(op verbs.Opcode, offset, length int) verbs.SendRequest {
	r := remote(op, l.local.span(0, length), l.region, loanOffset+offset)
	r.Key = l.key
	return r
}

func (l *loan) write(offset int) verbs.SendRequest { return l.access(verbs.OpWrite, offset, slot) }

// slack is how far past the window the target lets a request go, given the
// distance to the region's edge.
func (l *loan) slack(toEdge int) int {
	if l.can.UncheckedWindowBounds {
		return toEdge
	}
	return 0
}

func (l *loan) readsBack() {
	l.Helper()
	l.borrower.perform(l.access(verbs.OpRead, 0, loanLength))
	l.wantBytes("a Read through the window", l.local.contents(), l.region.contents()[loanOffset:][:loanLength])
	l.client.do(func() { copy(l.local.mem, pattern(loanLength, 2)) })
}

func (l *loan) refuses(e *endpoint, r verbs.SendRequest) {
	l.Helper()
	l.isRefused(e, r)
	l.wantBytes("the window's region", l.region.contents(), pattern(loanRegion, 1))
}

func windowLendsItsRange(l *loan) {
	l.borrower.perform(l.write(loanLength - slot))
	l.readsBack()
	want := pattern(loanRegion, 1)
	copy(want[loanOffset+loanLength-slot:], pattern(slot, 2))
	l.wantBytes("the window's region", l.region.contents(), want)
}

func windowRefusesAMissingRight(l *loan) {
	l.invalidate()
	l.binding.Access = verbs.RemoteRead
	l.owner.perform(l.bind())
	l.readsBack()
	l.refuses(l.borrower, l.write(0))
}

func windowRefusesAStaleKey(l *loan) {
	stale := l.write(0)
	l.invalidate()
	l.owner.perform(l.bind())
	l.readsBack()
	l.refuses(l.borrower, stale)
}

func windowMustBeInvalidated(l *loan) {
	r := l.bind()
	taken, _ := l.owner.offer(r)
	if taken == 1 {
		l.owner.sends.ends(r.ID)
	}
}

func windowHoldsItsRegion(l *loan) {
	l.require(l.UnheldRegions || l.region.tryClose() != nil, "closed a region that has a bound window")
	l.readsBack()
	l.invalidate()
	l.region.close()
}

func sendInvalidate(w *world) {
	r := verbs.SendRequest{ID: 73, Op: verbs.OpSendInvalidate, Flags: verbs.Signalled}
	if !w.can.SendInvalidate {
		client, _ := w.pair()
		client.posts("OpSendInvalidate", false, r)
		return
	}
	withWindow(func(l *loan) {
		// The second round binds what the peer has invalidated.
		for round := range 2 {
			if round > 0 {
				l.owner.perform(l.bind())
			}
			l.readsBack()
			sink := l.owner.receiveSlots(1)
			r.Key, r.Segments = l.key, l.local.span(0, slot)
			l.borrower.perform(r)
			c := l.owner.received(0, slot)
			l.require(c.Flags == verbs.HasInvalidated && c.Value == l.key, "got %+v, want the invalidated key %#x", c, l.key)
			l.wantBytes("the message", sink.contents(), pattern(slot, 2))
		}
		l.refuses(l.borrower, l.write(0))
	})(w)
}
