package qp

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
)

// usage sizes the credit windows of both directions by the frames that flow.
type usage struct {
	// The data frames of this period, and of the one before.
	sent, sentBefore       int
	arrived, arrivedBefore int
	measured               time.Duration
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
func (p *Path) fairShare() int {
	s := &p.shared.shortage
	if s.device != p.dev.Device() {
		return p.cfg.MaxWindow
	}
	if p.shared.Loop.Now().Sub(s.at) > 2*usagePeriod {
		*s = shortage{}
		return p.cfg.MaxWindow
	}
	return min(p.cfg.MaxWindow, max(fairWindow, 2*s.window))
}

// noteArrival asks for a wider window only if the peer fills this one within a
// period. On a slower link more credits would only lengthen its queue.
func (p *Path) noteArrival(starved bool) {
	p.arrived++
	window, recent := p.flow.Window(), p.arrived+p.arrivedBefore
	cramped := recent >= firstWindow && window < firstWindow && p.flow.Outstanding() == 0
	p.wantsWindow = p.wantsWindow || cramped || (starved && recent >= window)
}

func (p *Path) widen() {
	window, share, d := p.flow.Window(), p.fairShare(), p.dev.Device()
	want := min(window*windowGrowth, share) - window
	if want <= 0 {
		return
	}
	got := p.dev.Grow(want)
	p.flow.Grow(got)
	p.excess = 0
	// A pool that is merely growing, or a private queue that is full, is no shortage.
	if got == 0 && (d.LowOnBuffers() || (!p.cfg.Private && d.Pool().Free() > 2*spareBuffers)) &&
		(p.shared.shortage.device != d || window <= p.shared.shortage.window) {
		p.shared.shortage = shortage{d, window, p.shared.Loop.Now()}
	}
}

// measureUsage hands back the credits that we do not use, three quarters each period,
// and stops granting those that others need more.
func (p *Path) measureUsage(elapsed time.Duration) {
	if p.measured += elapsed; p.measured < usagePeriod {
		return
	}
	if used, keep := max(p.sent, p.sentBefore), p.flow.Credits()/windowGrowth; used <= keep && p.flow.HandBack(keep) {
		p.mustTell = true
		p.events.Writable()
	}
	// Memory that could not be registered gets another try.
	p.sinkRegistrar.failed = nil
	if p.sent+p.sentBefore == 0 {
		p.slots.Trim()
	}
	if p.excess = 0; p.flow.Window() > fairWindow {
		p.excess = p.flow.Window() - p.fairShare()
	}
	p.sentBefore, p.arrivedBefore, p.sent, p.arrived, p.measured = p.sent, p.arrived, 0, 0, 0
}
