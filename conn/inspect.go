package conn

import (
	"github.com/rdmareactor/rdmareactor/conn/internal/status"
)

func (m member) Brief() status.Brief {
	b := status.Brief{Serial: m.serial, State: m.current.State(), Paused: m.holds.Load() != 0}
	if m.dialer != nil {
		b.Target, b.Remote = m.dialer.name, m.dialer.remote
	}
	if l := m.link; l != nil && l.path.Remote.IsValid() {
		b.Local, b.Remote = l.path.Local, l.path.Remote
	}
	return b
}

func (m member) Connection() status.Connection {
	stats := m.Stats()
	s := status.Connection{
		Brief: m.Brief(), Raw: m.cfg.Raw != nil, Since: m.entered, Attempts: 1,
		Backlog: stats.Backlog, CreditStalls: stats.CreditStalls,
		MessagesSent: stats.MessagesSent, MessagesReceived: stats.MessagesReceived,
		BytesSent: stats.BytesSent, BytesReceived: stats.BytesReceived,
	}
	lastErr := m.cause
	if d := m.dialer; d != nil {
		s.Attempts = d.progress.Attempts
		if d.progress.Cause != nil {
			lastErr = d.progress.Cause
		}
	}
	if lastErr != nil {
		s.LastError = lastErr.Error()
	}
	if l := m.link; l != nil {
		s.Device, s.Retained = l.deviceName(), l.retained
		if p, ok := l.protocol.(*managed); ok {
			s.Credits, s.Granted, s.Window = p.flow.Credits(), p.flow.Outstanding(), p.flow.Window()
		}
	}
	for i := range m.history.Len() {
		s.Transitions = append(s.Transitions, *m.history.At(i))
	}
	return s
}

func (m listenerMember) Listener() status.Listener {
	ln := m.ln
	ln.mu.Lock()
	defer ln.mu.Unlock()
	s := status.Listener{
		Addr: ln.addr, State: "listening", Connections: ln.conns.Len(), Handshakes: ln.handshakes,
		Accepted: ln.accepted, Refused: ln.refused,
	}
	switch {
	case ln.closing:
		s.State = "closing"
	case ln.id == nil:
		s.State = "rebinding"
	case ln.paused:
		s.State = "paused"
	}
	return s
}
