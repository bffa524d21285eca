//go:build linux

package main

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"log"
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

func (j job) dialStream(ctx context.Context) (net.Conn, error) {
	if j.Network != "" {
		return new(net.Dialer).DialContext(ctx, j.Network, j.Addr)
	}
	r, err := j.reactor()
	if err != nil {
		return nil, err
	}
	return stream.Dialer{Reactor: r}.DialContext(ctx, "tcp", j.Addr)
}

// serveEach gives each connection a goroutine.
func (j job) serveEach(handle func(net.Conn)) (string, error) {
	ln, err := j.listenStream()
	if err != nil {
		return "", err
	}
	go func() {
		for {
			c, err := ln.Accept()
			if err != nil {
				log.Fatal(err)
			}
			go handle(c)
		}
	}()
	return ln.Addr().String(), nil
}

// answerEach answers every Size bytes with the first few of them.
func (j job) answerEach(answerSize int) (string, error) {
	return j.serveEach(func(c net.Conn) {
		defer c.Close()
		buffer := make([]byte, j.Size)
		var err error
		for err == nil {
			_, err = io.ReadFull(c, buffer)
			if err == nil {
				_, err = c.Write(buffer[:answerSize])
			}
		}
	})
}

func serveStreamEcho(j job) (string, error) { return j.answerEach(j.Size) }
func serveStreamBulk(j job) (string, error) { return j.answerEach(1) }

// driveStreamEcho has one request in flight on each connection.
func driveStreamEcho(j job) (outcome, error) {
	conns := make([]net.Conn, max(1, j.Conns))
	for i := range conns {
		var err error
		conns[i], err = j.dialStream(context.Background())
		if err != nil {
			return outcome{}, err
		}
	}
	m := newMeter()
	for _, c := range conns {
		message := make([]byte, j.Size)
		m.repeat(1, func() error {
			_, writeErr := c.Write(message)
			_, readErr := io.ReadFull(c, message)
			return errors.Join(writeErr, readErr)
		})
	}
	return m.measure(j)
}

// noise is memory that has been written to. Untouched pages would all be one, which flatters the cache.
func noise(size int) []byte {
	block := make([]byte, size)
	_, _ = rand.Read(block)
	return block
}

// driveStreamBulk counts the writes that the server has read.
func driveStreamBulk(j job) (outcome, error) {
	c, err := j.dialStream(context.Background())
	if err != nil {
		return outcome{}, err
	}
	m, block := newMeter(), noise(j.Size)
	go func() {
		var err error
		for err == nil {
			_, err = c.Write(block)
		}
		m.check(err)
	}()
	go func() {
		answers := make([]byte, 4096)
		for {
			n, err := c.Read(answers)
			if !m.check(err) {
				return
			}
			m.done.Add(int64(n))
		}
	}()
	return m.measure(j)
}
