package rpc

import (
	"cmp"
	"container/list"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// serverConn is a server's side of one connection.
type serverConn struct {
	server *Server
	remote string
	// base is what the contexts of calls derive from, and metadata is the client's own.
	// Neither changes once there has been a call.
	base     context.Context
	metadata Metadata

	// The loop alone uses these. counted means that the server's shutdown waits for the connection.
	counted   bool
	violation error
	member    member

	// workers.mu guards queue.
	queue jobQueue

	mu sync.Mutex
	transport
	spare     []*task
	spareJobs []*job
	// calls and streams count the tasks, and handlers the running OnGoroutine handlers.
	calls, streams, handlers int
	called                   bool
	// unsent weighs the answers that wait for their turns. Too many make the connection blocked.
	unsent  int
	blocked bool
	// waiting holds each *job that may not start yet.
	waiting  list.List
	starting bool
	pulls    pulls
	direct   directServer
	// stallTimer is set while a call holds the server's reserve of memory.
	stallTimer *time.Timer
	// closed is why the connection takes no more calls.
	closed     error
	sentGoAway bool
}

func newServerConn(server *Server, c *conn.Conn) *serverConn {
	s := &serverConn{server: server, remote: c.Info().Remote.String(), base: context.Background()}
	s.init(c, &s.mu, server.budget, &server.cfg.Conn, s.watchReserveLocked)
	s.direct.assist.Init(s.host.Loop())
	c.AllowDisconnect(true)
	// A client that does not read what it must be told is not listened to either.
	s.holding = func(full bool) {
		if full {
			c.Pause()
		} else {
			c.Resume()
		}
	}
	return s
}

func (s *serverConn) sendReady() {
	s.mu.Lock()
	defer s.mu.Unlock()
	cfg := &s.server.cfg
	s.mux.SendNow(wire.Header{Kind: wire.KindReady, ID: uint64(cfg.MaxRequestSize)}, wire.AppendNumber(nil, int64(cfg.MaxCalls)))
}

// leftUnused reports whether the client has disconnected before its first call.
func (s *serverConn) leftUnused(outcome error) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.called && errors.Is(outcome, conn.ErrPeerDisconnected)
}

// goAway tells the client to send no more calls.
func (s *serverConn) goAway() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.sentGoAway && s.closed == nil {
		s.sentGoAway = true
		s.mux.SendNow(wire.Header{Kind: wire.KindGoAway}, nil)
	}
}

func (s *serverConn) receive(frame []byte) {
	if s.server.aborted.Err() != nil {
		return
	}
	var admitted admission
	err := s.take(frame, &admitted)
	if err != nil {
		s.violation = violation(err)
		s.host.Loop().Logger().Warn("closing a connection", "remote", s.remote, "error", s.violation)
		s.mu.Lock()
		s.mux.SendNow(wire.Header{Kind: wire.KindFatal}, wire.AppendText(nil, err.Error()))
		s.mu.Unlock()
		s.close(&conn.ClosedError{Cause: s.violation})
	} else if admitted.task != nil {
		s.dispatch(&admitted)
	}
}

// take fills in the admission if a frame completes a call. An error means that the client
// has broken the protocol.
func (s *serverConn) take(frame []byte, admitted *admission) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed != nil {
		return nil
	}
	var a mux.Arrival
	err := s.mux.Receive(frame, &a)
	switch {
	case err != nil, a.Kind == 0:
	case a.Exhausted:
		a.Call.Owner.(*task).exhaustLocked()
	case a.Kind == wire.KindCall:
		err = s.calledLocked(&a, admitted)
	case a.Call != nil:
		err = a.Call.Owner.(*task).receivedLocked(&a)
	case a.Kind == wire.KindHello && !s.called && s.metadata == nil:
		var m wire.Metadata
		m, _, err = wire.ParseMetadata(a.Body)
		s.metadata = Metadata(m)
	default:
		err = misplaced(a.Header)
	}
	a.Buffer.Free()
	s.watchReserveLocked()
	return err
}

// receivedLocked takes a message that follows a call's first.
func (t *task) receivedLocked(a *mux.Arrival) error {
	s := t.sc
	switch {
	case a.Kind == wire.KindData && t.pipe != nil:
		return t.receivedDataLocked(a)
	case a.Partial:
	case a.Kind == wire.KindCancel && a.Flags&wire.Expired != 0:
		t.cutShortLocked(wire.Failure{Status: wire.DeadlinePassed}, context.DeadlineExceeded)
		return nil
	case a.Kind == wire.KindCancel:
		t.cutShortLocked(wire.Failure{Status: wire.Cancelled}, context.Canceled)
		return nil
	case a.Kind == wire.KindEnd && t.pipe != nil:
		t.pipe.recvErr = cmp.Or(t.pipe.recvErr, io.EOF)
		t.pipe.wakeLocked(&t.pipe.readable)
		return nil
	case a.Kind == wire.KindBulk && t.pull != nil:
		return s.pulledLocked(t.pull, a.Body)
	case a.Kind == wire.KindBulk && t.usedMemory:
		// The pull has been given up.
		return nil
	}
	return misplaced(a.Header)
}

func (t *task) receivedDataLocked(a *mux.Arrival) error {
	s := t.sc
	err := checkBody("message", a.Size, s.server.cfg.MaxRequestSize)
	switch {
	case t.pipe.recvErr == io.EOF: //nolint:errorlint // Only an End sets this very value.
		return errors.New("a message came after the end of its stream")
	case err != nil:
		t.cutShortLocked(wire.Failure{Status: wire.TooLarge, Text: err.Error()}, err)
	case a.Partial:
		s.mux.Assemble(a, nil)
	case !t.pipe.storeLocked(a):
		t.exhaustLocked()
	}
	return nil
}

// watchReserveLocked ends a call that keeps the reserve, for which the large messages of
// other clients wait, and sends nothing for StallTimeout.
func (s *serverConn) watchReserveLocked() {
	c, idle := s.mux.Reserved()
	if c == nil || s.stallTimer != nil {
		return
	}
	limit := stallTimeout(&s.server.cfg.Conn)
	if idle >= limit {
		c.Owner.(*task).exhaustLocked()
		return
	}
	s.stallTimer = time.AfterFunc(limit-idle, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.stallTimer = nil
		s.watchReserveLocked()
	})
}

func stallTimeout(cfg *conn.Config) time.Duration { return cmp.Or(cfg.StallTimeout, 30*time.Second) }

// close interrupts the unanswered calls, and ends our direction.
func (s *serverConn) close(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed != nil {
		return
	}
	s.closed = cause
	_ = s.conn.Close()
	s.Wake()
	if s.stallTimer != nil {
		s.stallTimer.Stop()
	}
	s.server.workers.discard(&s.queue)
	sweepLocked(&s.mu, &s.server.running, s.mux.Len(), func(step func()) {
		for c := range s.mux.Calls() {
			c.Owner.(*task).interruptLocked(cause)
			step()
		}
	})
}

// laterCounted is host.later for what the server's Done waits for.
func (s *serverConn) laterCounted(fn func()) {
	s.server.running.Add(1)
	s.host.later(func() {
		defer s.server.running.Done()
		fn()
	})
}

func overloaded(format string, n int) wire.Failure {
	return wire.Failure{Status: wire.Overloaded, Text: fmt.Sprintf(format, n)}
}
