package endpoint

import (
	"cmp"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/flow"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
)

const (
	// Bounds of the period of a tick.
	slowestTick = time.Second
	fastestTick = 10 * time.Millisecond
	// minRate is the speed, in bytes a second, from which a link counts as working
	// however much is queued on it. It is 100 kbit/s less a fifth for headers.
	minRate = 10_000
)

// timers add up the ticks, not the clock, so that a loop which was held up blames
// no peer for it.
type timers struct {
	stopTicks func()
	liveness  flow.Liveness
	// sinceData is the time since our data last moved, and deadlocked how long both sides
	// have been blocked.
	sinceData, deadlocked time.Duration
	// sinceGain is the time since a large message last grew, and gained is the bytes
	// that they have all gained in the time measured.
	sinceGain, measured time.Duration
	gained              int
}

func newLiveness(timeout, peerTimeout time.Duration) flow.Liveness {
	l := flow.Liveness{Timeout: timeout, Heartbeat: timeout}
	if peerTimeout > 0 {
		theirs := max(peerTimeout, flow.MinTimeout)
		l.Heartbeat = min(cmp.Or(timeout, theirs), theirs)
	}
	return l
}

func (e *Endpoint) startTicks() {
	period := e.liveness.TickPeriod(min(slowestTick, e.cfg.StallTimeout/4))
	if e.resume != nil {
		period = min(period, e.resume.TickPeriod())
	}
	e.stopTicks = e.shared.tickers.Subscribe(e.shared.loop, max(fastestTick, period), e.tick)
}

func (e *Endpoint) tick(elapsed time.Duration) {
	if !e.running() {
		return
	}
	e.backlog.tick()
	var err error
	switch {
	case e.raw:
		err = e.qp.tickRaw(elapsed)
	case e.resume != nil && !e.resume.Flowing():
		err = e.checkBreak(elapsed)
	default:
		err = e.checkPeer(elapsed)
	}
	if err != nil {
		e.owner.Fire(fsm.Timeout, err)
	}
}

// checkBreak stands in for the other timeouts while there is no link. A message that is half
// here makes way for others, and where it cannot, gets as long as on an ordinary connection.
func (e *Endpoint) checkBreak(elapsed time.Duration) error {
	_, err := e.resume.Tick(elapsed)
	if err != nil || len(e.unfinished) == 0 || !e.shared.reassembly.Contended() || e.unfinished[0].claim.Park() {
		return err
	}
	e.sinceGain += elapsed
	if e.sinceGain >= e.cfg.StallTimeout {
		return e.stalled("others need the memory of a large message that has been waiting for a link")
	}
	return nil
}

// checkPeer sends the heartbeats. An error is a timeout that ends the connection.
func (e *Endpoint) checkPeer(elapsed time.Duration) error {
	alive, err := e.carrier().Tick(elapsed)
	if err != nil {
		return err
	}
	if alive {
		e.liveness.Heard()
	}
	e.sinceData += elapsed
	beat, silent := e.liveness.Tick(elapsed)
	if silent {
		return fmt.Errorf("%w: nothing heard for %v", cause.ErrPeerSilent, e.liveness.Timeout)
	}
	if beat {
		e.announce()
	}
	if e.liveness.Silence() > time.Second {
		e.arrived.Trim()
		e.ready.Trim()
	}
	return cmp.Or(e.checkDeadlock(elapsed), e.checkReassembly(elapsed))
}

// checkDeadlock ends a connection on which each side has paused and waits for the
// other. A peer that is merely slow is never dropped.
func (e *Endpoint) checkDeadlock(elapsed time.Duration) error {
	blocked := (e.starved || e.lent > 0) && e.sinceData > elapsed && e.backlog.Any() && !e.cfg.AllowMutualPause
	if blocked != (e.status.Flags&wire.Blocked != 0) {
		e.status.Flags ^= wire.Blocked
		e.announce()
	}
	if !blocked || e.peerFlags&wire.Blocked == 0 {
		e.deadlocked = 0
		return nil
	}
	e.deadlocked += elapsed
	if e.deadlocked >= e.cfg.StallTimeout {
		return e.stalled("both sides have been paused with a backlog")
	}
	return nil
}

// checkReassembly frees the memory of a peer that has stopped in the middle of a
// message, or that is too slow while others wait.
func (e *Endpoint) checkReassembly(elapsed time.Duration) error {
	if len(e.unfinished) == 0 || e.unfinished[0].claim.Waiting() {
		e.sinceGain, e.measured, e.gained = 0, 0, 0
		return nil
	}
	e.sinceGain += elapsed
	if e.sinceGain >= e.cfg.StallTimeout {
		return e.stalled("a large message has made no progress")
	}
	e.measured += elapsed
	if e.measured < e.cfg.StallTimeout {
		return nil
	}
	slow := float64(e.gained) < minRate*e.measured.Seconds()
	e.measured, e.gained = 0, 0
	if slow && e.shared.reassembly.Contended() {
		return e.stalled("others need the memory of a large message that has been arriving at under 100 kbit/s")
	}
	return nil
}

func (e *Endpoint) stalled(how string) error {
	return fmt.Errorf("%w: %s for %v", cause.ErrStalled, how, e.cfg.StallTimeout)
}
