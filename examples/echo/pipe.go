package main

import (
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/conn"
)

const (
	chunkSize = 128 << 10
	chunks    = 16
)

// relay passes a fixed set of chunks round: from the reader to the server, to the
// writer and back. So a slow output stops the input, and because each channel can
// hold them all, the callback never blocks.
type relay struct {
	session              *session
	free, owed, verified chan []byte
	echoed               atomic.Int64 // bytes
}

// pipe sends in through the server to out, as fast as each read returns.
func pipe(s *session, in io.Reader, out io.Writer) error {
	r := &relay{session: s, free: make(chan []byte, chunks), owed: make(chan []byte, chunks), verified: make(chan []byte, chunks)}
	for range chunks {
		r.free <- make([]byte, chunkSize)
	}
	bar := newProgress()
	bar.show("connecting to %s", s.addr)
	c, err := s.dial(conn.Config{OnMessage: r.receive})
	bar.clear()
	if err != nil {
		return err
	}

	// Reading and writing a file cannot be cancelled, so after a failure these two
	// are left to end with the process.
	done := make(chan struct{})
	go r.write(out)
	go r.read(in, c, done)
	err = s.await(done, func() (int64, bool) { return r.echoed.Load(), len(r.owed) > 0 })
	if err != nil {
		return fmt.Errorf("after %d bytes: %w", r.echoed.Load(), err)
	}
	return nil
}

// read closes done when the input has ended and all of it has been written.
func (r *relay) read(in io.Reader, c *conn.Conn, done chan<- struct{}) {
	limit := min(chunkSize, c.Info().MaxMessageSize)
	for {
		chunk := <-r.free
		n, err := in.Read(chunk[:limit])
		if n == 0 {
			r.free <- chunk
		} else if !r.send(c, chunk[:n]) {
			return
		}
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			r.session.fail(err)
			return
		}
	}
	for range chunks {
		<-r.free
	}
	close(done)
}

func (r *relay) send(c *conn.Conn, chunk []byte) bool {
	r.owed <- chunk
	err := c.SendWait(r.session.ctx, chunk)
	// If the connection has ended, its callbacks tell why.
	if err != nil && !errors.Is(err, net.ErrClosed) {
		r.session.fail(err)
	}
	return err == nil
}

func (r *relay) receive(c *conn.Conn, m conn.Message) {
	select {
	case chunk := <-r.owed:
		err := compare(m.Bytes(), chunk)
		if err != nil {
			r.session.fail(err)
			c.Abort()
			return
		}
		r.echoed.Add(int64(len(chunk)))
		r.verified <- chunk
	default:
		r.session.fail(errUnasked)
	}
}

func (r *relay) write(out io.Writer) {
	for chunk := range r.verified {
		_, err := out.Write(chunk)
		if err != nil {
			r.session.fail(err)
			return
		}
		r.free <- chunk
	}
}
