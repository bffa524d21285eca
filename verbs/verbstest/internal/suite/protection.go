package suite

import (
	"github.com/rdmareactor/rdmareactor/verbs"
)

const guardedSize = 64

// badAccess is a request for memory that was not lent.
type badAccess struct {
	w *world
	// mem is all that the target region might be confused with.
	mem     []byte
	target  *region
	request verbs.SendRequest
}

// reregister replaces the target with a registration of the same bytes.
func (t *badAccess) reregister(pd verbs.PD, access verbs.Access) {
	t.target = t.w.server.registerIn(pd, t.mem[guardedSize:2*guardedSize], access)
	t.request.Key, t.request.RemoteAddr = t.target.remoteKey, t.target.addr
}

var operations = []struct {
	name  string
	op    verbs.Opcode
	right verbs.Access
}{
	{"Write", verbs.OpWrite, verbs.RemoteWrite},
	{"Read", verbs.OpRead, verbs.RemoteRead},
	{"Atomic", verbs.OpFetchAdd, verbs.RemoteAtomic},
}

func protectionCases() []Case {
	cases := []Case{
		{"WrongLocalKey", func(w *world) { badLocalSegment(w, func(s *verbs.Segment) { s.Key ^= 0x5500 }) }},
		{"SegmentPastItsRegion", func(w *world) { badLocalSegment(w, func(s *verbs.Segment) { s.Bytes = s.Bytes[:len(s.Bytes)+1] }) }},
		{"ReceiveWithoutLocalWrite", receiveWithoutLocalWrite},
	}
	for _, o := range operations {
		add := func(name string, corrupt func(*badAccess)) {
			cases = append(cases, Case{o.name + name, func(w *world) { checkBadAccess(w, o.op, o.right, corrupt) }})
		}
		add("WithWrongKey", func(t *badAccess) { t.request.Key ^= 0x5500 })
		add("BeforeTheStart", func(t *badAccess) { t.request.RemoteAddr -= 8 })
		add("PastTheEnd", func(t *badAccess) { t.request.RemoteAddr += guardedSize + 8 - uint64(len(t.request.Segments[0].Bytes)) })
		add("ThatWrapsAround", func(t *badAccess) { t.request.RemoteAddr = ^uint64(7) })
		add("InAnotherPD", func(t *badAccess) { t.reregister(t.w.server.allocPD(), verbs.LocalWrite|o.right) })
		add("AfterDeregistration", func(t *badAccess) { t.target.close() })
		add("WithoutTheRight", func(t *badAccess) {
			if o.op == verbs.OpRead && t.w.UncheckedReads {
				t.request.Key ^= 0x5500
				return
			}
			t.reregister(t.w.server.pd, readWrite&^o.right)
		})
	}
	return cases
}

func checkBadAccess(w *world, op verbs.Opcode, right verbs.Access, corrupt func(*badAccess)) {
	client, server := w.pair()
	local := w.client.register(pattern(16, 2), w.sinkAccess())
	t := &badAccess{w: w, mem: pattern(3*guardedSize, 1), request: send(1, local.whole())}
	t.request.Op, t.request.Operand = op, 1
	if op == verbs.OpFetchAdd {
		t.request.Segments = local.span(0, 8)
		if !w.can.Atomics {
			client.posts("an atomic", false, t.request)
			return
		}
	}
	bystander, itsPeer := w.pair()
	t.reregister(w.server.pd, verbs.LocalWrite|right)
	corrupt(t)
	w.isRefused(client, t.request)
	server.breaks()
	w.server.do(func() { t.mem = append([]byte(nil), t.mem...) })
	w.wantBytes("the guarded memory", t.mem, pattern(3*guardedSize, 1))
	w.wantBytes("the local buffer", local.contents(), pattern(16, 2))
	w.works(bystander, itsPeer)
}

// isRefused posts a request that the peer must refuse, ending the connection.
func (w *world) isRefused(e *endpoint, r verbs.SendRequest) {
	w.Helper()
	e.post(r)
	switch {
	case w.info.Transport != verbs.IWARP:
		e.sends.ends(r.ID, verbs.StatusRemoteAccess)
	case r.Op == verbs.OpWrite:
		// iWARP completes a Write before the peer has seen it.
		e.sends.ends(r.ID, verbs.StatusOK, verbs.StatusRemoteAccess, verbs.StatusFlushed)
	default:
		e.sends.ends(r.ID)
	}
	e.breaks()
}

func badLocalSegment(w *world, corrupt func(*verbs.Segment)) {
	client, server := w.pair()
	sink := w.server.blank(128)
	server.receive(1, sink.whole())
	r := send(1, w.client.register(pattern(128, 1)[:64], 0).whole())
	corrupt(&r.Segments[0])
	taken, _ := client.offer(r)
	if taken == 1 {
		client.sends.ends(1)
	}
	w.server.never("message from unregistered memory", func() bool {
		return server.receives.poll() > 0 && server.receives.polled[0].Status == verbs.StatusOK
	})
	w.wantBytes("the peer's buffer", sink.contents(), make([]byte, 128))
}

func receiveWithoutLocalWrite(w *world) {
	client, server := w.pair()
	sink := w.server.register(make([]byte, slot), 0)
	taken, _ := attempt(w.server, func() (int, error) {
		return server.qp.PostReceive([]verbs.ReceiveRequest{{ID: 1, Segments: sink.whole()}})
	})
	if taken == 1 {
		requests, _ := w.client.slotSends(1)
		client.post(requests...)
		server.receives.ends(1)
	}
	w.wantBytes("a read-only buffer", sink.contents(), make([]byte, slot))
}
