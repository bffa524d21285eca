//go:build linux

package main

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"

	"github.com/rdmareactor/rdmareactor/conn/stream"
)

// listenStream and dialStream give every network the same net.Conn code.
func (j job) listenStream() (net.Listener, error) {
	switch j.Network {
	case "tcp":
		return net.Listen("tcp", "127.0.0.1:0")
	case "unix":
		return net.Listen("unix", "@rdmareactor-bench-"+rand.Text())
	}
	r, err := j.reactor()
	if err != nil {
		return nil, err
	}
	return stream.Listen(r, j.listenAddr(), stream.Config{})
}

func (j job) dialStream() (net.Conn, error) {
	if j.Network != "" {
		return net.Dial(j.Network, j.Addr)
	}
	r, err := j.reactor()
	if err != nil {
		return nil, err
	}
	return stream.Dial(context.Background(), r, j.Addr, stream.Config{})
}

// serveStream answers each Size bytes: a small read with itself, a large one with a byte.
func serveStream(j job) (string, error) {
	ln, err := j.listenStream()
	if err != nil {
		return "", err
	}
	go func() {
		c, err := ln.Accept()
		buffer := make([]byte, j.Size)
		answer := buffer
		if j.Size > smallSize {
			answer = buffer[:1]
		}
		for err == nil {
			if _, err = io.ReadFull(c, buffer); err == nil {
				_, err = c.Write(answer)
			}
		}
	}()
	return ln.Addr().String(), nil
}

func driveStreamEcho(j job) (outcome, error) {
	c, err := j.dialStream()
	if err != nil {
		return outcome{}, err
	}
	message := make([]byte, j.Size)
	return newMeter().repeat(1, func() error {
		_, writeErr := c.Write(message)
		_, readErr := io.ReadFull(c, message)
		return errors.Join(writeErr, readErr)
	}).measure(j.Length)
}

// driveStreamBulk counts the writes that the server has read.
func driveStreamBulk(j job) (outcome, error) {
	c, err := j.dialStream()
	if err != nil {
		return outcome{}, err
	}
	m, block := newMeter(), make([]byte, j.Size)
	_, _ = rand.Read(block)
	go func() {
		var err error
		for err == nil {
			_, err = c.Write(block)
		}
		m.check(err)
	}()
	go func() {
		answers := make([]byte, 4096)
		for n, err := c.Read(answers); err == nil; n, err = c.Read(answers) {
			m.done.Add(int64(n))
		}
	}()
	return m.measure(j.Length)
}
