package conn

import (
	"crypto/tls"

	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/conn/internal/status"
)

// Brief implements status.Connector.
func (o owner) Brief() status.Brief {
	c := o.c
	b := status.Brief{Serial: c.serial, State: c.current.State(), Paused: c.backlog.Any()}
	if c.dial != nil {
		b.Target, b.Remote = c.dial.Name, c.dial.Remote
	}
	l := c.link
	if l != nil && l.Route.Remote.IsValid() {
		b.Local, b.Remote = l.Route.Local, l.Route.Remote
	} else if c.opened {
		b.Remote = c.Info().Remote
	}
	return b
}

// Connection implements status.Connector.
func (o owner) Connection() status.Connection {
	c, stats, info := o.c, o.c.Stats(), o.c.Info()
	s := status.Connection{
		Brief: o.Brief(), Raw: c.cfg.Raw != nil, Since: c.history.Entered, Attempts: 1, SharedMemory: info.SharedMemory, Transitions: c.history.Recent(),
		Resumable: info.Resumable, Breaks: stats.Breaks, TimeBroken: stats.TimeBroken,
		Backlog: stats.Backlog, CreditStalls: stats.CreditStalls,
		MessagesSent: stats.MessagesSent, MessagesReceived: stats.MessagesReceived,
		BytesSent: stats.BytesSent, BytesReceived: stats.BytesReceived,
		Reads: stats.Reads, Writes: stats.Writes, Atomics: stats.Atomics, BytesRead: stats.BytesRead, BytesWritten: stats.BytesWritten,
	}
	if info.TLS != nil {
		s.TLS = tls.CipherSuiteName(info.TLS.CipherSuite)
	}
	lastErr := c.cause
	if c.dial != nil {
		p := c.dial.Progress()
		s.Attempts = p.Attempts
		if p.Cause != nil {
			lastErr = p.Cause
		}
	}
	r := c.resumption
	if r != nil && r.cause != nil {
		lastErr = r.cause
	}
	if lastErr != nil {
		s.LastError = lastErr.Error()
	}
	l := c.link
	if l != nil {
		s.Device, s.Provider = l.DeviceName(), l.Provider()
		if l.Fallback != nil {
			s.Fallback = l.Fallback.Error()
		}
		s.MadeBy, s.Pairing = madeBy(l)
		if l.QP != nil {
			s.Credits, s.Granted, s.Window = l.QP.Credits()
		}
	}
	if c.endpoint != nil {
		s.Retained = c.endpoint.RetainedBytes()
	}
	return s
}

// madeBy says nothing of a link that has no device yet.
func madeBy(l *connect.Link) (way, ports string) {
	switch {
	case l.Route.Pairing != nil:
		return "pairing", l.Route.Pairing.String()
	case l.Route.Device == nil:
		return "", ""
	case l.Fallback != nil || l.Route.Device.Info().Capabilities.InProcess:
		return "tcp", ""
	}
	return "rdma_cm", ""
}
