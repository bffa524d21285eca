//go:build linux

package main

import (
	"errors"

	"github.com/rdmareactor/rdmareactor/conn"
)

// floodStep is how many one-way messages the server acknowledges at a time.
const floodStep = 1024

func serveFlood(j job) (string, error) {
	received := 0
	return j.listen(func(c *conn.Conn, _ conn.Message) {
		received++
		if received%floodStep == 0 {
			_ = c.Send(nil)
		}
	})
}

// driveFlood keeps Width steps of messages on their way. With Unbatched each is an
// operation, and so a frame, of its own.
func driveFlood(j job) (outcome, error) {
	r, err := j.reactor()
	if err != nil {
		return outcome{}, err
	}
	m, message := newMeter(), make([]byte, j.Size)
	send := func(c *conn.Conn, n int) {
		var err error
		for ; n > 0 && err == nil; n-- {
			if j.Unbatched {
				err = c.Post(conn.Op{Kind: conn.OpSend, Header: message})
			} else {
				err = c.Send(message)
			}
		}
		if err != nil {
			m.check(errors.Join(errors.New("a message was refused"), err))
		}
	}
	_, err = j.dial(r, m, func(c *conn.Conn) { send(c, j.Width*floodStep) }, func(c *conn.Conn, _ conn.Message) {
		m.done.Add(floodStep)
		send(c, floodStep)
	})
	if err != nil {
		return outcome{}, err
	}
	return m.measure(j)
}
