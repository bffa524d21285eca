package shm

import (
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// maxRings is how many of a reactor's connections have rings at one time, and
	// maxMeetings how many are arranging them.
	maxRings    = 128
	maxMeetings = 8
	// maxSpun is how many rings a spinning loop polls. The others wake it.
	maxSpun = 16
	// pollsPerSpin is how many looks at a ring it takes between system calls.
	pollsPerSpin = 4096
)

// Shared is what the paths of one loop have in common.
type Shared struct {
	engine.SharedMemory
	loop *loop.Loop
	// rings counts the connections that have or are arranging them.
	rings, meetings int
	spun            []*Path
	spins           bool
}

// NewShared may be called anywhere.
func NewShared(l *loop.Loop, cfg engine.SharedMemory) *Shared {
	return &Shared{SharedMemory: cfg, loop: l}
}

func (s *Shared) oneIn(n int) bool { return n > 0 && s.loop.Random().IntN(n) == 0 }

// rings is a connection's shared memory, with the socket that wakes the peer.
type rings struct {
	meeting
	in    reader
	out   writer
	watch verbs.Watch
	idle  time.Duration

	// attached means that the peer reads our ring, and written that it has news.
	attached, written bool
	reserved          bool
	// wanted is the size of the body that waits for room, and stalled means that the
	// wait has been counted.
	wanted  int
	stalled bool
	spun    bool
	// closing means that we want to write no more, and closed that the peer has been
	// told. abandoned means that nothing more is read either.
	closing, closed, peerClosed, abandoned bool
}

func (r *rings) writable() bool {
	r.attached = r.attached || r.out.shared.attached.Load() != 0
	return r.attached && !r.closing
}

// attach starts to use the memory of a meeting.
func (p *Path) attach(m meeting) error {
	r := &rings{meeting: m, in: reader{encrypted: p.cfg.Encrypted}}
	ours := 0
	if !p.cfg.Offers {
		ours = 1
	}
	r.out.shared, r.out.ring = direction(m.file, ours)
	r.in.shared, r.in.ring = direction(m.file, 1-ours)
	var err error
	if r.watch, err = p.shared.loop.Watch(int(m.bell), verbs.Readable, p.woken); err != nil {
		m.close()
		return err
	}
	p.rings = r
	r.in.shared.attached.Store(1)
	p.cfg.Changed(true)
	p.poll()
	return nil
}

func (p *Path) woken(verbs.Readiness) {
	r := p.rings
	rung, hungUp := r.bell.drain()
	// A spinning loop looks at the ring itself, and must not guess at the socket.
	if rung && !p.shared.loop.Spinning() {
		r.watch.Favour()
	}
	if hungUp {
		r.peerClosed = true
		r.watch.Stop()
		p.stopWriting()
	}
	if p.rings != nil {
		p.poll()
	}
}

// read hands over the records that are due.
func (p *Path) read() {
	for r := p.rings; r != nil && !r.abandoned; r = p.rings {
		var rec record
		ok, err := r.in.read(p.received, &rec)
		if ok {
			r.idle = 0
			f := &p.frame
			f.Kind, f.Status, f.Body, f.Buffer = rec.kind, p.status, rec.body, path.Buffer{Key: rec.number}
			err = p.events.Frame(f)
		}
		if err != nil {
			r.abandoned = true
			p.events.Failed(cause.Protocol(err))
		} else if !ok {
			return
		}
	}
}

// poll takes what is new in both rings, and then sees to it that more is noticed.
func (p *Path) poll() {
	r, s := p.rings, p.shared
	if !r.spun && s.loop.Spinning() && len(s.spun) < maxSpun {
		if !s.spins {
			s.spins = true
			s.loop.AddSpinner(s)
		}
		r.spun, s.spun = true, append(s.spun, p)
	}
	if !r.spun {
		// The flags come first, so that whatever this look misses wakes us.
		r.in.shared.readerAsleep.Store(1)
		if r.wanted > 0 {
			r.out.shared.writerAsleep.Store(1)
		}
	}
	if r.wanted > 0 && r.out.fits(r.wanted) {
		r.wanted = 0
		p.events.Writable()
	}
	p.read()
	p.closeIfDone()
}

func (p *Path) awaitRoom(size int) {
	r := p.rings
	if !r.stalled {
		r.stalled = true
		p.CountStall()
	}
	if r.wanted = size; r.spun {
		return
	}
	if r.out.shared.writerAsleep.Store(1); r.out.fits(size) && p.Sending() {
		p.events.Writable()
	}
}

// Spin implements loop.Spinner.
func (s *Shared) Spin(found func()) {
	for polls := 0; polls < pollsPerSpin && len(s.spun) > 0 && !s.loop.HasPosts(); polls += len(s.spun) {
		begun := false
		// Polling can take a path off the list, and never one before it.
		for i := len(s.spun) - 1; i >= 0; i-- {
			if p := s.spun[i]; p.rings.hasNews(p.received) {
				if !begun {
					begun = true
					found()
				}
				p.poll()
			}
		}
		if begun {
			return
		}
	}
}

func (r *rings) hasNews(received uint32) bool {
	return (r.in.due(received) && !r.abandoned) || (r.wanted > 0 && r.out.fits(r.wanted))
}

// Rest implements loop.Spinner.
func (s *Shared) Rest() {
	spun := s.spun
	s.spun = nil
	for _, p := range spun {
		p.rings.spun = false
		p.poll()
	}
	clear(spun)
	s.spun = spun[:0]
}

// stopWriting sends later frames through the queue pair, and asks the peer to do so too.
func (p *Path) stopWriting() {
	r := p.rings
	if !r.closing {
		// A turn ends the reservation, and tries again with whatever waits for room.
		r.closing, r.wanted = true, 0
		p.events.Writable()
	}
	p.closeIfDone()
}

// closeIfDone gives back the rings once neither side writes and all has been released.
func (p *Path) closeIfDone() {
	r := p.rings
	if r == nil || !r.closing || r.reserved {
		return
	}
	if !r.closed {
		r.closed = true
		r.bell.hangUp()
	}
	if allRead := r.abandoned || (r.peerClosed && !r.in.pending()); !allRead || r.in.held.Len() > 0 {
		return
	}
	r.watch.Stop()
	r.close()
	s := p.shared
	s.rings, s.spun = s.rings-1, slices.DeleteFunc(s.spun, func(other *Path) bool { return other == p })
	p.rings, p.frames = nil, 0
	p.cfg.Changed(false)
}
