// Package resume is a path that outlives its links. It keeps each data frame until
// the peer has acknowledged it, and sends the rest again on the next link. It does
// no I/O. Everything here is for the loop alone.
package resume

import (
	"errors"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/flow"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

// Shared is what the paths of one loop have in common. The zero value is ready for use.
type Shared struct {
	routes map[Route]*route
	// logged is the size of all the replay logs.
	logged int
}

// Config describes one end.
type Config struct {
	Shared    *Shared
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
// answer with Detach unless the link is only silent.
type Path struct {
	cfg    Config
	events path.Events
	log    replayLog
	// liveness has no Timeout of its own, since that follows from estimate and from rest.
	liveness flow.Liveness
	estimate estimate
	rest
	// sentData means that a frame has left since lastTick.
	sentData bool
	lastTick time.Time
	// supervisor is nil until the connection is open.
	supervisor    Supervisor
	silenceLimits SilenceLimits

	// link is the current link, and nil during a break. holder is the one whose frames
	// the owner has, which no later link's may join.
	link, holder *Link
	// status is ours, and peerStatus the peer's latest.
	status, peerStatus path.Status
	// received counts the frames that the owner has had, and told copies it as of the
	// last trailer.
	received, told uint32
	// everSent is the number of the frame after the last that any link was given.
	everSent uint32
	// synced means that the peer has said on this link where to go on.
	synced, ended, leaving bool
	everHeard              bool
	peer                   wire.Trailer
}

// New returns a path without a link.
func New(cfg Config) *Path {
	return &Path{
		cfg: cfg, lastTick: cfg.Now(),
		log:      replayLog{buffers: cfg.Buffers, frameBody: cfg.FrameBody, limit: min(cfg.Limit, maxLog), total: &cfg.Shared.logged},
		estimate: estimate{base: cfg.Timeout, peerTimeout: flow.MinTimeout},
	}
}

// Notify names the owner.
func (p *Path) Notify(events path.Events) { p.events = events }

// Attach goes on over a new link, whose events must go to the result.
func (p *Path) Attach(below LinkPath, on Route, first bool) *Link {
	p.link, p.synced = &Link{path: p, below: below}, first
	p.estimate.linkTimes, p.liveness = linkTimes{proven: first}, flow.Liveness{}
	p.peer.Last, p.peer.Resting = false, false
	if p.cfg.Dialled {
		p.joinRoute(on)
	}
	below.Announce(p.status)
	below.SendControl()
	return p.link
}

// Detach gives up the current link for good.
func (p *Path) Detach() {
	p.raiseAlarm()
	p.leaveRoute()
	p.link, p.synced, p.log.sent, p.estimate.proven = nil, false, 0, false
}

// Leave tells the peer not to wait for another link, and reports whether it could try.
func (p *Path) Leave() bool {
	p.leaving = true
	if p.link == nil || !p.link.below.Sending() {
		return false
	}
	p.link.below.SendControl()
	p.link.below.Flush(path.Hints{Closing: true})
	return true
}

// Flowing reports whether there is a link on which the peer is heard, and has said where to go on.
func (p *Path) Flowing() bool { return p.synced && !p.estimate.silent }

// End says that the owner needs nothing more from the peer.
func (p *Path) End() {
	if !p.ended && p.link != nil {
		p.link.below.SendControl()
	}
	p.ended = true
}

// MayLeave reports whether the peer can do without us, once we have ended. Only the
// dialler can come back, so it stays until the listener has ended too.
func (p *Path) MayLeave() bool { return p.peer.Ended || !p.cfg.Dialled }

// Reserve implements path.Path.
func (p *Path) Reserve(size int) []byte {
	p.send()
	if !p.synced || !p.log.allSent() || p.log.full() {
		return nil
	}
	return p.log.reserve(min(size, p.cfg.FrameBody))
}

// Commit implements path.Path.
func (p *Path) Commit(kind wire.Kind, body []byte) {
	p.wake()
	p.log.commit(kind, body)
	p.send()
}

// Send implements path.Path.
func (p *Path) Send(kind wire.Kind, body []byte) bool {
	kept := p.Reserve(len(body))
	if kept != nil {
		p.Commit(kind, append(kept, body...))
	}
	return kept != nil
}

// Cancel implements path.Path.
func (p *Path) Cancel() { p.log.reserved = false }

// send gives the link the frames that it has not had.
func (p *Path) send() {
	if !p.log.allSent() {
		p.sendUnsent()
	}
}

func (p *Path) sendUnsent() {
	for l := &p.log; p.synced && !l.allSent() && p.link.below.Sending(); l.sent++ {
		f := l.frames.At(l.sent)
		if !p.link.below.Send(f.kind, f.body) {
			return
		}
		p.sentData = true
		if l.acked+uint32(l.sent) == p.everSent {
			p.everSent++
		}
	}
}

// Announce implements path.Path.
func (p *Path) Announce(status path.Status) {
	p.status = status
	if p.link != nil {
		p.link.below.Announce(status)
	}
}

// Flush implements path.Path.
func (p *Path) Flush(hints path.Hints) (idle bool) {
	link := p.link
	if link == nil {
		return false
	}
	if link.waiting.Len() > 0 {
		err := link.passWaiting()
		if err != nil {
			p.events.Failed(cause.Protocol(err))
			return false
		}
	}
	p.send()
	if p.received-p.told >= ackFrames {
		link.below.SendControl()
	}
	// The peer's next control frame waits for our reply to its last.
	hints.Waiting = hints.Waiting || hints.Closing || p.log.full() || !p.active
	hints.Behind = hints.Behind || link.waiting.Len() > 0
	link.below.Flush(hints)
	return p.cfg.Dialled && p.MayLeave()
}

// Release implements path.Path.
func (p *Path) Release(buffer path.Buffer) {
	link := p.holder
	link.below.Release(buffer)
	link.held--
	if link.held > 0 || link.current() {
		return
	}
	p.events.Writable()
	if link.released != nil {
		link.released()
	}
}

// Close gives back all frames, once the last link is gone.
func (p *Path) Close() {
	p.leaveRoute()
	if p.link != nil {
		p.link.Close(func() {})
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
	p.peer, p.synced = t, true
	if p.resting {
		// Samples are rare now, and one that a break has stretched would last for minutes.
		p.estimate.roundTrip = 0
	}
	p.estimate.note(&t, p.clock(), n > 0 || p.log.frames.Len() == 0)
	return nil
}
