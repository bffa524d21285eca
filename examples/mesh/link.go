package main

import (
	"context"
	"errors"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
)

// Reasons for a refusal, which the dialler sees.
const (
	reasonStranger  = "no hello has come from you"
	reasonWrongNode = "the node that you want is not here"
	reasonConnected = "we are connected already"
	reasonCrossed   = "our dials crossed, and mine stays"
)

// link is a node's one connection to a member.
type link struct {
	// conn is our unfinished dial, the open connection, or nil.
	conn *conn.Conn
	open bool
	// expected is the deadline of the member's dial, once we have accepted it.
	expected time.Time
	// failure is why the last dial failed, so that it is logged only once.
	failure string
}

func (n *node) connConfig() conn.Config {
	return conn.Config{
		OnRequest: n.onRequest, OnOpen: n.onOpen, OnMessage: n.onMessage, OnClose: n.onClose, OnDialError: n.onDialError,
		MaxMessageSize: maxMessage, MaxBacklog: 16 * maxMessage,
		HandshakeTimeout: n.timeout, HeartbeatTimeout: n.timeout, CloseTimeout: n.timeout,
	}
}

// connect dials once, unless a connection exists or is on its way.
func (n *node) connect(m *member) {
	if m.conn != nil || time.Now().Before(m.expected) {
		return
	}
	cfg := n.connConfig()
	cfg.PrivateData, cfg.Source, cfg.NoRetry = introduction(n.self.ID, m.ID), n.self.Addr.Addr().String(), true
	c, err := conn.Start(context.Background(), n.reactor, m.Addr.String(), cfg)
	if err != nil {
		n.logFailure(m, err)
		return
	}
	// We are on the loop, so no callback can come first.
	c.SetValue(m)
	m.conn = c
}

// onRequest applies the rule that both ends of a pair share: of two dials that
// cross, the one from the lower ID stays. The other never opens.
func (n *node) onRequest(r *conn.Request) {
	from, to, ok := readIntroduction(r.PrivateData())
	// An answer fails only if the request has lapsed.
	m := n.members[from]
	switch {
	case !ok || !n.running || to != n.self.ID:
		_ = r.Reject(reasonWrongNode)
	case m == nil:
		_ = r.Reject(reasonStranger)
	case m.open:
		// If the member knows better, the heartbeats will soon tell us too.
		_ = r.Reject(reasonConnected)
	case m.conn != nil && n.self.ID < m.ID:
		_ = r.Reject(reasonCrossed)
	default:
		if m.conn != nil {
			m.conn.Abort()
		}
		m.conn, m.expected = nil, time.Now().Add(n.timeout)
		r.SetValue(m)
		_ = r.Accept(nil)
	}
}

func (n *node) onOpen(c *conn.Conn) {
	m := c.Value().(*member)
	if !n.running || n.members[m.ID] != m || m.conn != nil && m.conn != c {
		// It was accepted so long ago that we had given up on it.
		c.Abort()
		return
	}
	m.link = link{conn: c, open: true}
	n.logf("%v is connected", m)
}

func (n *node) onClose(c *conn.Conn, err error) {
	m := c.Value().(*member)
	if m.conn != c {
		return
	}
	m.link = (link{})
	if err != nil {
		n.logf("%v is disconnected: %v", m, err)
	} else {
		n.logf("%v has closed its connection", m)
	}
}

func (n *node) onDialError(c *conn.Conn, err *conn.DialError) {
	m := c.Value().(*member)
	if m.conn != c {
		return
	}
	m.conn = nil
	// A node's own refusal is part of the plan.
	rejected, ok := errors.AsType[*conn.RejectedError](err)
	if !ok || !rejected.Final {
		n.logFailure(m, err)
	}
}

func (n *node) logFailure(m *member, err error) {
	if m.failure != err.Error() {
		m.failure = err.Error()
		n.logf("%v cannot be dialled: %v", m, err)
	}
}
