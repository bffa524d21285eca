//go:build linux

package main

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"net"

	"github.com/panjf2000/gnet/v2/pkg/netpoll"
	"golang.org/x/sys/unix"
)

func driveConnectTCP(j job) (outcome, error) {
	message := make([]byte, j.Size)
	return newMeter().repeat(1, func() error {
		c, err := net.Dial("tcp", j.Addr)
		if err != nil {
			return err
		}
		_, writeErr := c.Write(message)
		_, readErr := io.ReadFull(c, message)
		return errors.Join(writeErr, readErr, c.Close())
	}).measure(j)
}

// echoBatched answers each length-prefixed message, after sending first of its own.
// It writes only when it has no more input, so messages share system calls.
func echoBatched(c net.Conn, m *meter, size, first int) error {
	const prefix = 2
	in, out := bufio.NewReaderSize(c, 64<<10), bufio.NewWriterSize(c, 64<<10)
	message := make([]byte, prefix+size)
	binary.BigEndian.PutUint16(message, uint16(size))
	// A bufio.Writer keeps its error for Flush.
	for range first {
		_, _ = out.Write(message)
	}
	for {
		if in.Buffered() < len(message) {
			err := out.Flush()
			if err != nil {
				return err
			}
		}
		_, err := io.ReadFull(in, message[:prefix])
		if err != nil {
			return err
		}
		_, err = io.ReadFull(in, message[prefix:][:binary.BigEndian.Uint16(message)])
		if err != nil {
			return err
		}
		m.done.Add(1)
		_, _ = out.Write(message)
	}
}

func serveBatchedTCP(j job) (string, error) {
	return j.serveEach(func(c net.Conn) { _ = echoBatched(c, newMeter(), j.Size, 0) })
}

func driveBatchedTCP(j job) (outcome, error) {
	c, err := net.Dial("tcp", j.Addr)
	if err != nil {
		return outcome{}, err
	}
	m := newMeter()
	go func() { m.check(echoBatched(c, m, j.Size, j.Width)) }()
	return m.measure(j)
}

// bounce writes back whatever arrives on a socket, on gnet's poller and nothing else.
func bounce(c net.Conn, m *meter, first []byte) error {
	file, err := c.(*net.TCPConn).File()
	if err != nil {
		return err
	}
	defer file.Close()
	// Go's own poller must not watch the socket too.
	fd, err := unix.Dup(int(file.Fd()))
	err = errors.Join(err, c.Close(), file.Close(), unix.SetNonblock(fd, true))
	if err != nil {
		return err
	}
	poller, err := netpoll.OpenPoller()
	if err != nil {
		return err
	}
	buffer := make([]byte, 4096)
	attachment := &netpoll.PollAttachment{FD: fd, Callback: func(int, netpoll.IOEvent, netpoll.IOFlags) error {
		n, _ := unix.Read(fd, buffer)
		if n > 0 {
			_, err := unix.Write(fd, buffer[:n])
			m.done.Add(1)
			m.check(err)
		}
		return nil
	}}
	_, err = unix.Write(fd, first)
	err = errors.Join(err, poller.AddRead(attachment, false))
	if err != nil {
		return err
	}
	return poll(poller, attachment)
}

func servePoller(j job) (string, error) {
	return j.serveEach(func(c net.Conn) { _ = bounce(c, newMeter(), nil) })
}

func drivePoller(j job) (outcome, error) {
	c, err := net.Dial("tcp", j.Addr)
	if err != nil {
		return outcome{}, err
	}
	m := newMeter()
	go func() { m.check(bounce(c, m, make([]byte, j.Size))) }()
	return m.measure(j)
}
