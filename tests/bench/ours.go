//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func (j job) reactor() (*reactor.Reactor, error) {
	if j.Local {
		return reactor.New(reactor.Config{Spin: j.Spin})
	}
	if j.Kernel {
		return reactor.New(reactor.Config{Provider: ibv.Provider{}, Spin: j.Spin})
	}
	return reactor.New(reactor.Config{Provider: iwarp.Provider{}, Spin: j.Spin})
}

func (j job) listenAddr() string {
	if j.Kernel {
		return guestAddr + ":0"
	}
	return "127.0.0.1:0"
}

// makeResumable is nil in the build against the release.
var makeResumable func(*conn.Config)

func (j job) config(onMessage func(*conn.Conn, conn.Message)) conn.Config {
	cfg := conn.Config{OnMessage: onMessage, ReadThreshold: j.ReadThreshold}
	if j.NoHeartbeat {
		cfg.HeartbeatTimeout = -1
	}
	if j.Resume {
		makeResumable(&cfg)
	}
	return cfg
}

func (j job) listen(onMessage func(*conn.Conn, conn.Message)) (string, error) {
	r, err := j.reactor()
	if err != nil {
		return "", err
	}
	ln, err := conn.Listen(r, j.listenAddr(), j.config(onMessage))
	if err != nil {
		return "", err
	}
	return ln.Addr().String(), nil
}

// dial connects, and has the meter fail if the connection ends.
func (j job) dial(r *reactor.Reactor, m *meter, onOpen func(*conn.Conn), onMessage func(*conn.Conn, conn.Message)) (*conn.Conn, error) {
	cfg := j.config(onMessage)
	cfg.OnOpen = onOpen
	cfg.OnClose = func(_ *conn.Conn, err error) { m.check(errors.Join(errors.New("the connection ended"), err)) }
	return conn.Dial(context.Background(), r, j.Addr, cfg)
}

func serveEcho(j job) (string, error) {
	return j.listen(func(c *conn.Conn, m conn.Message) { _ = c.Send(m.Bytes()) })
}

func driveEcho(j job) (outcome, error) {
	r, err := j.reactor()
	if err != nil {
		return outcome{}, err
	}
	m := newMeter()
	if err := j.startEchoes(r, m); err != nil {
		return outcome{}, err
	}
	return m.measure(j.Length)
}

// startEchoes keeps Width messages going round.
func (j job) startEchoes(r *reactor.Reactor, m *meter) error {
	message := make([]byte, j.Size)
	_, err := j.dial(r, m, func(c *conn.Conn) {
		for range j.Width {
			m.check(c.Send(message))
		}
	}, func(c *conn.Conn, reply conn.Message) {
		if len(reply.Bytes()) != j.Size {
			m.check(fmt.Errorf("an echo has %d bytes", len(reply.Bytes())))
		}
		m.done.Add(1)
		m.check(c.Send(message))
	})
	return err
}

// serveSink acknowledges each message, so that only delivered ones are counted.
func serveSink(j job) (string, error) {
	return j.listen(func(c *conn.Conn, m conn.Message) {
		if len(m.Bytes()) == j.Size {
			_ = c.Send(nil)
		}
	})
}

func driveBulk(j job) (outcome, error) {
	r, err := j.reactor()
	if err != nil {
		return outcome{}, err
	}
	// Untouched memory would all be one zero page, which flatters the cache.
	payload := make([]byte, j.Size)
	for i := range payload {
		payload[i] = byte(i)
	}
	region, err := conn.Register(payload, 0)
	if err != nil {
		return outcome{}, err
	}
	m, op := newMeter(), conn.Op{Kind: conn.OpSend, Local: []conn.Slice{region.All()}}
	fill := func(c *conn.Conn) {
		err := c.Post(op)
		for err == nil {
			err = c.Post(op)
		}
		if !errors.Is(err, conn.ErrBacklogFull) {
			m.check(err)
		}
	}
	if _, err := j.dial(r, m, fill, func(c *conn.Conn, _ conn.Message) {
		m.done.Add(1)
		fill(c)
	}); err != nil {
		return outcome{}, err
	}
	return m.measure(j.Length)
}

func driveConnect(j job) (outcome, error) {
	r, err := j.reactor()
	if err != nil {
		return outcome{}, err
	}
	message, echoed := make([]byte, j.Size), make(chan error, 1)
	cfg := conn.Config{OnMessage: func(*conn.Conn, conn.Message) { echoed <- nil }}
	m := newMeter()
	cfg.OnClose = func(_ *conn.Conn, err error) { m.check(err) }
	// As with package net, Close returns before the peer has answered.
	return m.repeat(1, func() error {
		c, err := conn.Dial(context.Background(), r, j.Addr, cfg)
		if err != nil {
			return err
		}
		if err := c.Send(message); err != nil {
			return err
		}
		return errors.Join(<-echoed, c.Close())
	}).measure(j.Length)
}
