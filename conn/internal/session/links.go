package session

import (
	"crypto/tls"
	"errors"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/path/resume"
	"github.com/rdmareactor/rdmareactor/conn/internal/path/secure"
	"github.com/rdmareactor/rdmareactor/conn/internal/path/shm"
	"github.com/rdmareactor/rdmareactor/internal/loop"
)

// resuming is what a session needs to go from link to link.
type resuming struct {
	*resume.Path
	cfg       *Config
	frameBody int
	leg       *resume.Leg
	// lingering closes a link that is broken, but whose end would mislead the peer.
	lingering func()
}

// stack builds the paths of a managed session, from the link up: shared memory,
// resuming and TLS. The top one's events go to whatever notify is given.
func (s *Session) stack(cfg *Config, maxDelay time.Duration) (top path.Path, notify func(path.Events)) {
	l := s.link
	carrier := s.carrier(cfg, maxDelay)
	top, notify = carrier, func(events path.Events) { s.handOver(cfg, events) }
	if !l.Resumable() && cfg.TLS == nil {
		return top, notify
	}
	limits := l.Limits
	if s.limits = &limits; l.Resumable() {
		limits.MessagesOnly = "it may resume on another device, where no key is valid"
		s.resume = &resuming{cfg: cfg, frameBody: limits.FrameBody, Path: resume.New(resume.Config{
			Buffers: s.shared.Buffers(), FrameBody: limits.FrameBody, Limit: cfg.MaxBacklog, Timeout: cfg.BreakTimeout,
			Dialled: l.Dialled(), Now: s.shared.loop.Now,
		})}
		top, notify = s.resume.Path, func(events path.Events) {
			s.resume.Notify(events)
			s.attach(carrier, true)
		}
	}
	if cfg.TLS == nil {
		return top, notify
	}
	s.secure = secure.New(secure.Config{
		TLS: cfg.tlsFor(l), Dialled: l.Dialled(), Loop: s.shared.loop, Buffers: s.shared.Buffers(),
		FrameBody: limits.FrameBody, Local: l.Route.Local, Remote: l.Route.Remote,
	}, top)
	limits.FrameBody, limits.MessagesOnly = secure.FrameBody(limits.FrameBody), "TLS cannot encrypt what a device moves by itself"
	beneath := notify
	return s.secure, func(events path.Events) {
		s.secure.Notify(events)
		beneath(s.secure)
	}
}

// tlsFor checks the certificate against the host that was dialled, as tls.Dial does.
func (c *Config) tlsFor(l *connect.Link) *tls.Config {
	if !l.Dialled() || c.TLS.ServerName != "" {
		return c.TLS
	}
	named := c.TLS.Clone()
	named.ServerName = l.Host
	return named
}

// carrier returns the path of the current link.
func (s *Session) carrier(cfg *Config, maxDelay time.Duration) resume.Carrier {
	l := s.link
	if l.Path.Pace(maxDelay); !l.SharesMemory() {
		return l.Path
	}
	s.local = shm.New(s.shared.rings, shm.Config{Offers: l.Dialled(), Lends: cfg.AlwaysLends, Encrypted: cfg.TLS != nil, Changed: s.ringsChanged}, l.Path)
	return s.local
}

// ringsChanged counts, because the rings of a broken link may outlast it.
func (s *Session) ringsChanged(inUse bool) {
	if inUse {
		s.rings++
	} else {
		s.rings--
	}
	if s.rings == 0 || (inUse && s.rings == 1) {
		s.owner.PathChanged(inUse)
	}
}

// handOver opens the current link, and gives events what it has had so far.
func (s *Session) handOver(cfg *Config, events path.Events) {
	l := s.link
	if s.local != nil {
		s.local.Notify(events)
		events = s.local
	}
	l.QP.Open(events, &l.Limits, cfg.StallTimeout)
	l.HandOver(events)
	s.owner.Schedule()
}

func (s *Session) attach(carrier resume.Carrier, first bool) {
	r, l := s.resume, s.link
	r.leg = r.Attach(carrier, first, l.Limits.Device.Capabilities.InProcess)
	l.Path.Trailer = r.leg.AppendTrailer
	s.handOver(r.cfg, r.leg)
}

var errFrameSize = errors.New("resumed with smaller frames")

// Resume goes on over a new link, after Suspend. The owner gets the event Resume
// when the peer has said where.
func (s *Session) Resume(l *connect.Link) {
	if s.link = l; l.Limits.FrameBody < s.resume.frameBody {
		l.Failed(cause.Protocol(errFrameSize))
		return
	}
	s.attach(s.carrier(s.resume.cfg, time.Second), false)
}

// Suspend gives up the current link, and returns how long it had been silent. With
// linger, the peer is not told until there is another.
func (s *Session) Suspend(linger bool) (silence time.Duration) {
	r, on := s.resume, s.shared.loop
	l, local, leg := s.link, s.local, r.leg
	s.link, s.local, r.leg = nil, nil, nil
	l.Abandon()
	// The session may still hold frames that are in the link's memory.
	finish := func() { leg.Close(func() { on.Schedule(loop.Poll, l.Finish) }) }
	destroy := func() {
		l.Close(func() error {
			if local != nil {
				local.Stop()
			}
			on.Schedule(loop.Poll, finish)
			return cause.ErrClosed
		})
	}
	if linger {
		s.endLingering()
		r.lingering = destroy
	} else {
		on.Post(destroy)
	}
	return r.Detach()
}

func (s *Session) endLingering() {
	if r := s.resume; r.lingering != nil {
		s.shared.loop.Post(r.lingering)
		r.lingering = nil
	}
}

// Resumable reports whether the session may outlive its link.
func (s *Session) Resumable() bool { return s.resume != nil }

// NeedsNoLink reports whether a resumable session has ended cleanly, and the peer
// does not depend on its resuming.
func (s *Session) NeedsNoLink() bool { return s.EndedCleanly() && s.resume.MayLeave() }

// PeerHasNoDevice reports whether only the peer's process can end its side of the link.
func (s *Session) PeerHasNoDevice() bool { return s.resume.PeerHasNoDevice() }

// TLS describes the handshake, once it has succeeded.
func (s *Session) TLS() *tls.ConnectionState {
	if s.secure == nil {
		return nil
	}
	return s.secure.State()
}

// TLSError returns why the handshake has failed at this end, if it has.
func (s *Session) TLSError() error {
	if s.secure == nil {
		return nil
	}
	return s.secure.Err()
}

// SharesMemory reports whether the messages take rings now.
func (s *Session) SharesMemory() bool { return s.rings > 0 }

// Flowing reports whether a resumable session has a link, and knows where to go on.
func (s *Session) Flowing() bool { return s.resume.Synced() }
