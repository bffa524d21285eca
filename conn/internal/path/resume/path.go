// Package resume is a path that outlives its links. It keeps each data frame until
// the peer has acknowledged it, and sends the rest again on the next link. It does
// no I/O. Everything here is for the loop alone.
package resume

import (
	"errors"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

// Config describes one end.
type Config struct {
	Buffers   *bulk.Cache
	FrameBody int
	// Limit is the number of unacknowledged bytes at which sending waits.
	Limit int
	// Timeout is the least time without a sign of the peer that counts as a break.
	Timeout time.Duration
	// Dialled marks the end that disconnects when both have ended.
	Dialled bool
	Now     func() time.Time
}

// Path implements path.Path. Its owner's Failed hears of a link's failure, and is to
// answer with Detach.
type Path struct {
	cfg    Config
	events path.Events
	log    replayLog
	live   liveness

	// leg is the current link, and nil during a break. holder is the one whose frames
	// the owner has, which no later link's may join.
	leg, holder *Leg
	// status is ours, and peerStatus the peer's latest.
	status, peerStatus path.Status
	// received counts the frames that the owner has had, and told copies it as of the
	// last trailer.
	received, told uint32
	// everSent is the number of the frame after the last that any link was given.
	everSent uint32
	// synced means that the peer has said on this link where to go on.
	synced, ended, watching bool
	peer                    wire.Trailer
}

// New returns a path without a link.
func New(cfg Config) *Path {
	return &Path{
		cfg: cfg, log: replayLog{buffers: cfg.Buffers, frameBody: cfg.FrameBody, limit: cfg.Limit},
		live: liveness{base: cfg.Timeout, peerTimeout: MinTimeout},
	}
}

// Notify names the owner.
func (p *Path) Notify(events path.Events) { p.events = events }

// TickPeriod returns the longest time between calls of Tick.
func (p *Path) TickPeriod() time.Duration {
	// The peer's timeout may be as short as MinTimeout.
	return min(p.cfg.Timeout/ticksPerTimeout, MinTimeout/beatsPerTimeout)
}

// Attach goes on over a new link, whose events must go to the result.
func (p *Path) Attach(carrier Carrier, first, noDevice bool) *Leg {
	p.leg, p.synced, p.live.linkTimes = &Leg{path: p, carrier: carrier, noDevice: noDevice}, first, linkTimes{proven: first}
	carrier.Announce(p.status)
	carrier.SendControl()
	return p.leg
}

// Detach gives up the current link for good, and returns how long it had been silent.
func (p *Path) Detach() (silence time.Duration) {
	p.leg, p.synced, p.log.sent = nil, false, 0
	return p.live.sinceHeard
}

// Watch makes silence count from now on.
func (p *Path) Watch() { p.watching = true }

// Synced reports whether frames flow.
func (p *Path) Synced() bool { return p.synced }

// PeerHasNoDevice reports whether only the peer's process can end its side of the link.
func (p *Path) PeerHasNoDevice() bool { return p.peer.NoDevice }

// End says that the owner needs nothing more from the peer.
func (p *Path) End() {
	if !p.ended && p.leg != nil {
		p.leg.carrier.SendControl()
	}
	p.ended = true
}

// MayLeave reports whether the peer can do without us, once we have ended. Only the
// dialler can come back, so it stays until the listener has ended too.
func (p *Path) MayLeave() bool { return p.peer.Ended || !p.cfg.Dialled }

// Reserve implements path.Path.
func (p *Path) Reserve(size int) []byte {
	if p.send(); !p.synced || !p.log.allSent() || p.log.full() {
		return nil
	}
	if size == path.Ahead || size > p.cfg.FrameBody {
		size = p.cfg.FrameBody
	}
	return p.log.reserve(size)
}

// Commit implements path.Path.
func (p *Path) Commit(kind wire.Kind, body []byte) {
	p.log.commit(kind, body)
	p.send()
}

// Cancel implements path.Path.
func (p *Path) Cancel() { p.log.reserved = false }

// send gives the link the frames that it has not had.
func (p *Path) send() {
	for l := &p.log; p.synced && !l.allSent() && p.leg.carrier.Sending(); l.sent++ {
		f := l.frames.At(l.sent)
		body := p.leg.carrier.Reserve(len(f.body))
		if body == nil {
			return
		}
		p.leg.carrier.Commit(f.kind, append(body, f.body...))
		if l.acked+uint32(l.sent) == p.everSent {
			p.everSent++
		}
	}
}

// Announce implements path.Path.
func (p *Path) Announce(status path.Status) {
	if p.status = status; p.leg != nil {
		p.leg.carrier.Announce(status)
	}
}

// Flush implements path.Path.
func (p *Path) Flush(hints path.Hints) (idle bool) {
	leg := p.leg
	if leg == nil {
		return false
	}
	if err := leg.passWaiting(); err != nil {
		p.events.Failed(cause.Protocol(err))
		return false
	}
	if p.send(); p.received-p.told >= ackFrames {
		leg.carrier.SendControl()
	}
	// The peer's next acknowledgement may be waiting for our reply to its last.
	hints.Waiting = hints.Waiting || hints.Closing || p.log.full()
	hints.Behind = hints.Behind || leg.waiting.Len() > 0
	leg.carrier.Flush(hints)
	return p.cfg.Dialled && p.MayLeave()
}

// Release implements path.Path.
func (p *Path) Release(buffer path.Buffer) {
	leg := p.holder
	leg.carrier.Release(buffer)
	if leg.held--; leg.held > 0 || leg.current() {
		return
	}
	if p.events.Writable(); leg.released != nil {
		leg.released()
	}
}

// Tick implements path.Path. A link that has stalled or is silent raises Failed.
func (p *Path) Tick(elapsed time.Duration) (alive bool, err error) {
	if p.log.trim(); p.leg == nil {
		return true, nil
	}
	carrier := p.leg.carrier
	if carrier.Sending() {
		if alive, err = carrier.Tick(elapsed); alive {
			p.live.sinceHeard = 0
		}
	}
	timeout := p.live.timeout()
	switch beat, silent := p.live.tick(elapsed); {
	case silent && p.watching:
		err = fmt.Errorf("%w: nothing heard for %v", cause.ErrPeerSilent, timeout)
	case beat || silent:
		p.live.sinceBeat = 0
		carrier.Announce(p.status)
		carrier.SendControl()
		p.events.Writable()
	}
	if err != nil {
		p.events.Failed(err)
	}
	return true, nil
}

// Close gives back all frames, once the last link is gone.
func (p *Path) Close() {
	if p.leg != nil {
		p.leg.Close(func() {})
	}
	p.log.drop(p.log.frames.Len())
	p.log.dropTail()
}

func (p *Path) clock() uint32 { return uint32(p.cfg.Now().UnixMilli()) }

var errCount = errors.New("acknowledged frames that were not sent, or took back an acknowledgement")

func (p *Path) noteTrailer(body []byte) error {
	t, err := wire.ParseTrailer(body)
	if err != nil {
		return err
	}
	n := t.Received - p.log.acked
	if n > p.everSent-p.log.acked || (p.synced && n > uint32(p.log.sent)) {
		return errCount
	}
	p.log.drop(int(n))
	p.peer, p.synced, p.live.proven = t, true, p.live.proven || n > 0
	p.live.note(&t, p.clock())
	return nil
}
