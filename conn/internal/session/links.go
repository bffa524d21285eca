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
	s.limits = &limits
	if l.Resumable() {
		limits.MessagesOnly = "it may resume on another device, where no key is valid"
		s.resume = &resuming{cfg: cfg, frameBody: limits.FrameBody, Path: resume.New(resume.Config{
			Shared: &s.shared.resumes, Buffers: s.shared.Buffers(), FrameBody: limits.FrameBody, Limit: cfg.MaxBacklog,
			Timeout: cfg.BreakTimeout, Dialled: l.Dialled(), Now: s.shared.loop.Now,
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
	l.Path.Pace(maxDelay)
	if !l.SharesMemory() {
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
	r.leg = r.Attach(carrier, resume.Route{Provider: l.Provider(), Local: l.Route.Local.Addr(), Remote: l.Route.Remote}, first)
	l.Path.Trailer = r.leg.AppendTrailer
	s.handOver(r.cfg, r.leg)
}

var errFrameSize = errors.New("resumed with smaller frames")

// Resume goes on over a new link, after Suspend. The owner gets the event Resume
// when the peer has said where.
func (s *Session) Resume(l *connect.Link) {
	s.link = l
	if l.Limits.FrameBody < s.resume.frameBody {
		l.Failed(cause.Protocol(errFrameSize))
		return
	}
	s.attach(s.carrier(s.resume.cfg, time.Second), false)
}

// Suspend gives up the current link. With linger, the peer is not told until another works.
func (s *Session) Suspend(linger bool) {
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
	r.Detach()
}

// lastWordTime is how long an adapter gets to send a frame, before it would drop that
// along with its queue pair.
const lastWordTime = 20 * time.Millisecond

// Leave tells the peer of a resumable session not to wait for another link. It reports
// whether it has taken the link, to close that a moment later.
func (s *Session) Leave() (taken bool) {
	r := s.resume
	if !r.Leave() || s.link == nil || s.link.Limits.Device.Capabilities.InProcess {
		return false
	}
	s.Suspend(true)
	s.shared.loop.NewTimer(r.lingering).Reset(lastWordTime)
	r.lingering = nil
	return true
}

func (s *Session) endLingering() {
	r := s.resume
	if r.lingering != nil {
		s.shared.loop.Post(r.lingering)
		r.lingering = nil
	}
}

// Resumable reports whether the session may outlive its link.
func (s *Session) Resumable() bool { return s.resume != nil }

// NeedsNoLink reports whether a resumable session has ended cleanly, and the peer
// does not depend on its resuming.
func (s *Session) NeedsNoLink() bool { return s.EndedCleanly() && s.resume.MayLeave() }

// Links returns the path of a resumable session.
func (s *Session) Links() *resume.Path { return s.resume.Path }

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

// tickInBreak stands in for the protocol's tick, since no other timeout counts the time of a break.
func (s *Session) tickInBreak(elapsed time.Duration) error {
	_, err := s.resume.Tick(elapsed)
	return err
}
