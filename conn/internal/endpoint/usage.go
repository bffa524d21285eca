package endpoint

import (
	"time"

	"github.com/rdmareactor/rdmareactor/internal/device"
)

const (
	// A connection starts with firstWindow while few buffers are committed, and with
	// the minimum among many, most of which will be idle.
	firstWindow  = 8
	fewBuffers   = 256
	windowGrowth = 4
	// fairWindow is what a connection keeps however short of buffers others are.
	fairWindow  = 4
	usagePeriod = time.Second
	// spareBuffers is how many the pool must have free for a refusal to be no shortage of its own.
	spareBuffers = 128
)

// usage sizes the credit windows of both directions by the frames that flow.
type usage struct {
	// The data frames of this period, and of the one before.
	sentNow, sentBefore       int
	arrivedNow, arrivedBefore int
	measured                  time.Duration
	// wantsWindow means that the peer has been held back by its credits.
	wantsWindow bool
	// excess is how many credits are not to be granted again.
	excess int
}

// shortage is the smallest window that has lately been refused growth on a device.
type shortage struct {
	device *device.Device
	window int
	at     time.Time
}

// fairShare returns the most that the window may be while others go short.
func (q *QP) fairShare() int {
	s := &q.shared.shortage
	if s.device != q.dev.Device() {
		return q.cfg.MaxWindow
	}
	if q.shared.loop.Now().Sub(s.at) > 2*usagePeriod {
		*s = shortage{}
		return q.cfg.MaxWindow
	}
	return min(q.cfg.MaxWindow, max(fairWindow, 2*s.window))
}

func (q *QP) noteArrival(starved bool) {
	q.arrivedNow++
	if starved || q.credits.Outstanding() <= 1 {
		q.considerWidening(starved)
	}
}

// considerWidening asks for a wider window only if the peer fills this one within a
// period. On a slower link more credits would only lengthen its queue.
func (q *QP) considerWidening(starved bool) {
	window, recent := q.credits.Window(), q.arrivedNow+q.arrivedBefore
	// In so narrow a window, each frame is answered by a control frame that grants its credit.
	cramped := window < firstWindow && recent >= 2*window && q.credits.Outstanding() <= 1
	q.wantsWindow = q.wantsWindow || cramped || (starved && recent >= window)
}

func (q *QP) widen() {
	window, share, d := q.credits.Window(), q.fairShare(), q.dev.Device()
	// More than the link has lately carried would be a queue of many seconds, behind which
	// the peer's grants to us would wait.
	carried := max(q.arrivedNow+q.arrivedBefore, firstWindow*windowGrowth)
	want := min(window*windowGrowth, share, carried) - window
	if want <= 0 {
		return
	}
	got := q.dev.Grow(want)
	q.credits.Grow(got)
	q.excess = 0
	// A pool that is merely growing, or a private queue that is full, is no shortage.
	if got == 0 && (d.LowOnBuffers() || (!q.cfg.Private && d.Pool().Free() > spareBuffers)) &&
		(q.shared.shortage.device != d || window <= q.shared.shortage.window) {
		q.shared.shortage = shortage{d, window, q.shared.loop.Now()}
	}
}

// measureUsage hands back the credits that we do not use, three quarters each period,
// and stops granting those that others need more.
func (q *QP) measureUsage(elapsed time.Duration) {
	q.measured += elapsed
	if q.measured < usagePeriod {
		return
	}
	used, keep := max(q.sentNow, q.sentBefore), q.credits.Available()/windowGrowth
	if used <= keep && q.credits.HandBack(keep) {
		q.mustTell = true
		q.events.Writable()
	}
	// Memory that could not be registered gets another try.
	q.sinkRegistrar.failed = nil
	if q.sentNow+q.sentBefore == 0 {
		q.slots.Trim()
	}
	q.excess = 0
	if q.credits.Window() > fairWindow {
		q.excess = q.credits.Window() - q.fairShare()
	}
	q.rings.busy = q.rings.busy * 3 / 4
	q.sentBefore, q.arrivedBefore, q.sentNow, q.arrivedNow, q.measured = q.sentNow, q.arrivedNow, 0, 0, 0
}
