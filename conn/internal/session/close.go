package session

import "github.com/rdmareactor/rdmareactor/conn/internal/backlog"

func (p parts) PeerClosed() {
	closesItself := p.owner.PeerClosed(!p.gate.Has(backlog.Aborted))
	p.closeWhenIdle = !closesItself
}

func (p parts) CloseRequested() {
	if !p.owner.PeerDraining(!p.gate.Has(backlog.Aborted) && !p.gate.Ending()) {
		p.closeWhenIdle = true
	}
}

func (s *Session) closeIfIdle() {
	if s.closeWhenIdle && s.idle() {
		s.closeWhenIdle = false
		s.owner.CloseUnasked()
	}
}

// idle reports whether the application has nothing that it may still answer. A managed
// peer's request comes behind its messages, and so only raw ones can be left.
func (s *Session) idle() bool {
	undelivered := s.raw != nil && s.raw.Path.Arrived().Len() > 0
	return !undelivered && s.gate.Retained() == 0 && !s.gate.Has(backlog.Paused)
}

// CloseLast asks the peer to end its direction, so that ours can follow once everything
// is answered. A raw peer cannot be asked, so only the application is waited for.
func (s *Session) CloseLast() {
	if s.raw != nil {
		s.closeWhenIdle = true
		s.owner.Schedule()
	} else {
		s.queue.RequestClose()
	}
}

// Progress returns a number that changes whenever messages move, in either direction.
func (s *Session) Progress() uint64 { return s.protocol.Progress() }

// AskForProgress has a peer that reads slowly say that it still does.
func (s *Session) AskForProgress() {
	if s.managed != nil {
		s.managed.AskForProgress()
	}
}

// Acknowledged reports whether our direction has ended with everything delivered.
func (s *Session) Acknowledged() bool {
	if s.raw != nil {
		return s.raw.EndedCleanly()
	}
	return s.managed.Acknowledged()
}
