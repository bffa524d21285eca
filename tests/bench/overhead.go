//go:build linux

package main

import (
	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func serveNothing(job) (string, error) { return "nowhere", nil }

// driveOverhead counts the messages of one connection whose ends are both on one loop, with
// one in flight and no I/O. That is the framework's own time to send and receive each.
func driveOverhead(j job) (outcome, error) {
	r, err := reactor.New(reactor.Config{Provider: new(noIO)})
	if err != nil {
		return outcome{}, err
	}
	const step = 256
	m, messages := newMeter(), 0
	echo := func(c *conn.Conn, message conn.Message) {
		messages++
		if messages%step == 0 {
			m.done.Add(step)
		}
		m.check(c.Send(message.Bytes()))
	}
	ln, err := conn.Listen(r, j.listenAddr(), j.config(echo))
	if err != nil {
		return outcome{}, err
	}
	j.Addr = ln.Addr().String()
	_, err = j.dial(r, m, func(c *conn.Conn) { m.check(c.Send(make([]byte, j.Size))) }, echo)
	if err != nil {
		return outcome{}, err
	}
	return m.measure(j)
}
