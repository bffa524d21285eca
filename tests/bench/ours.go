//go:build linux

package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/localtls"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
)

// process holds the one reactor that all of a process's connections share.
var process struct {
	once    sync.Once
	reactor *reactor.Reactor
	err     error
}

func (j job) reactor() (*reactor.Reactor, error) {
	process.once.Do(func() {
		cfg := reactor.Config{Spin: j.Spin}
		if !j.Near && !j.Rings {
			cfg.SharedMemory = reactor.SharedMemoryOff
		}
		if j.Kernel {
			cfg.Provider = ibv.Provider{}
		}
		process.reactor, process.err = reactor.New(cfg)
	})
	return process.reactor, process.err
}

func (j job) listenAddr() string {
	if j.Kernel {
		return guestAddr + ":0"
	}
	return "127.0.0.1:0"
}

func (j job) tlsConfig() *tls.Config {
	if !j.TLS {
		return nil
	}
	return localtls.Config()
}

func (j job) config(onMessage func(*conn.Conn, conn.Message)) conn.Config {
	cfg := conn.Config{OnMessage: onMessage, ReadThreshold: j.ReadThreshold, TLS: j.tlsConfig()}
	if j.NoHeartbeat {
		cfg.HeartbeatTimeout = -1
	}
	if j.Resume {
		cfg.Resume = time.Minute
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
	err = j.startEchoes(r, m)
	if err != nil {
		return outcome{}, err
	}
	return m.measure(j)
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
	region, err := conn.Register(noise(j.Size), 0)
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
	_, err = j.dial(r, m, fill, func(c *conn.Conn, _ conn.Message) {
		m.done.Add(1)
		fill(c)
	})
	if err != nil {
		return outcome{}, err
	}
	return m.measure(j)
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
		err = c.Send(message)
		if err != nil {
			return err
		}
		return errors.Join(<-echoed, c.Close())
	}).measure(j)
}
