package valkey

import (
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
)

// Each command, and each Write with immediate data, takes one of the server's 1,024
// receives. One that finds none ends the connection, and the protocol has no credits. But
// the server answers getServerFeature in order, after it has posted the earlier receives
// again, so that command serves as a probe which returns them.
const (
	// usableReceives leaves the rest for offers, probes and the last Write before a close.
	usableReceives = 1000
	probeEvery     = 256
	// keepalivePeriod is that of package net. Only a send can find that the server's host is gone.
	keepalivePeriod = 15 * time.Second
)

// credits counts the server's receives.
type credits struct {
	// used counts those that we have taken, and returned those known to be posted again.
	used, returned uint64
	// probes holds what used was when each unanswered probe was sent.
	probes []uint64
	// usedAtKeepalive tells whether anything has been sent in the last period.
	usedAtKeepalive uint64
}

func (cr *credits) available() bool { return cr.used-cr.returned < usableReceives }

// post sends an op that takes a receive. c.mu is held, as in the rest of this file.
func (c *Conn) post(op conn.Op) {
	c.credits.used++
	// A refusal means that the connection is ending, and OnClose tells why.
	_ = c.conn.Post(op)
}

func (c *Conn) sendCommand(cmd command) {
	c.post(conn.Op{Kind: conn.OpSend, Header: cmd[:]})
}

func (c *Conn) probe() {
	c.credits.probes = append(c.credits.probes, c.credits.used)
	c.sendCommand(newCommand(getServerFeature))
}

func (c *Conn) probeIfDue() {
	if len(c.credits.probes) == 0 && c.credits.used-c.credits.returned >= probeEvery {
		c.probe()
	}
}

func (c *Conn) noteProbeReply() error {
	cr := &c.credits
	if len(cr.probes) == 0 {
		return errUnaskedReply
	}
	cr.returned, cr.probes = cr.probes[0], cr.probes[1:]
	if c.closed {
		c.disconnectIfRead()
		return nil
	}
	c.probeIfDue()
	c.flush()
	return nil
}

// keepAlive runs on its timer, without the lock.
func (c *Conn) keepAlive() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed || c.failure != nil {
		return
	}
	if c.credits.used == c.credits.usedAtKeepalive && c.credits.available() {
		c.sendCommand(newCommand(keepalive))
		c.probeIfDue()
	}
	c.credits.usedAtKeepalive = c.credits.used
	c.timer.Reset(keepalivePeriod)
}
