package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// session is the server's end of a control connection. It has a goroutine, because
// its requests wait.
type session struct {
	*server
	conn    *conn.Conn
	scratch *conn.Region
	window  *conn.Window
	watched *conn.Conn
	logged  bool
}

// serve answers requests until the connection ends, and then frees the scratch memory.
func (s *session) serve(requests <-chan []byte) {
	for {
		select {
		case b := <-requests:
			s.answer(b)
		case <-s.conn.Done():
			if s.scratch != nil {
				_ = s.scratch.Release(s.ctx)
			}
			return
		}
	}
}

func (s *session) answer(b []byte) {
	var (
		q request
		a reply
	)
	err := json.Unmarshal(b, &q)
	if err == nil {
		err = s.await(s.ctx, scratchSize, func(ctx context.Context) error { return s.do(ctx, q, &a) })
	}
	if err != nil {
		a = reply{Error: err.Error()}
		if errors.Is(err, verbs.ErrLockedMemory) {
			a.Advice = s.RaiseLimit()
		}
	}
	out, _ := json.Marshal(a)
	// After a timeout the device may still have the scratch memory, so nothing may follow.
	if s.conn.Send(out) != nil || errors.Is(err, errNoAnswer) {
		s.conn.Abort()
	}
}

func (s *session) do(ctx context.Context, q request, a *reply) (err error) {
	info := s.conn.Info()
	switch q.Op {
	case opEndpoint:
		a.Endpoint, _, err = s.describe(ctx, info.Local.Addr(), info.Device, info.Port)
		if !s.logged {
			s.logged = true
			fmt.Fprintf(s.log, "%s  checked by %v\n", time.Now().Format(time.TimeOnly), info.Remote.Addr())
		}
	case opHost:
		_, a.Host, err = s.describe(ctx, info.Local.Addr(), info.Device, info.Port)
	case opCounters:
		a.Counters = countersOf(info.Device, info.Port)
	case opScratch:
		a.Memory, err = s.allocate(ctx, q.Size, q.Private)
	case opWatch:
		c, ok := s.conns.Load(q.ID)
		if !ok {
			return errors.New("no such connection")
		}
		s.watched = c.(*conn.Conn)
	case opEnded:
		if s.watched == nil {
			return errors.New("no connection is watched")
		}
		err = s.awaitDone(ctx, s.watched.Done())
		if err == nil && s.watched.Err() != nil {
			a.Failure = s.watched.Err().Error()
		}
	case opFill, opDigest, opRead, opWrite, opLend:
		return s.useScratch(ctx, q, a)
	case opRevoke, opRevoked:
		if s.window == nil {
			return errors.New("no window is lent")
		}
		if q.Op == opRevoke {
			s.window.RevokeFunc(nil)
		}
		err = s.awaitDone(ctx, s.window.Done())
		if err == nil {
			s.window = nil
		}
	default:
		return fmt.Errorf("unknown operation %q", q.Op)
	}
	return err
}

// allocate makes the session's scratch memory. Private memory is open to the client
// only through a window.
func (s *session) allocate(ctx context.Context, size int, private bool) (d conn.Descriptor, err error) {
	switch {
	case s.scratch != nil:
		return d, errors.New("this connection has its scratch memory already")
	case size < 1 || size > scratchSize:
		return d, fmt.Errorf("scratch memory has 1 to %d bytes, not %d", scratchSize, size)
	}
	access := sinkAccess(s.conn)
	if !private {
		access = sharedAccess(s.conn)
	}
	s.scratch, err = conn.Register(make([]byte, size), access)
	if err != nil || private {
		return d, err
	}
	return s.conn.Describe(ctx, s.scratch.All())
}

// sinkAccess is the least that lets a Read on c land in a region.
func sinkAccess(c *conn.Conn) conn.Access {
	if c.Info().Capabilities.ReadNeedsRemoteWrite {
		return conn.RemoteWrite
	}
	return conn.LocalWrite
}

// sharedAccess lets the peer of c do all that the device can with a region.
func sharedAccess(c *conn.Conn) conn.Access {
	if c.Info().Capabilities.Atomics {
		return conn.RemoteRead | conn.RemoteWrite | conn.RemoteAtomic
	}
	return conn.RemoteRead | conn.RemoteWrite
}

func (s *session) useScratch(ctx context.Context, q request, a *reply) (err error) {
	if s.scratch == nil {
		return errors.New("this connection has no scratch memory")
	}
	if q.Memory.Length > uint64(len(s.scratch.Bytes())) {
		return fmt.Errorf("%d bytes do not fit the scratch memory", q.Memory.Length)
	}
	start := s.scratch.Slice(0, int(q.Memory.Length))
	switch q.Op {
	case opFill:
		fill(s.scratch.Bytes(), q.Seed)
	case opDigest:
		a.Digest = digest(s.scratch.Bytes())
	case opRead:
		return s.conn.Read(ctx, q.Memory, 0, start)
	case opWrite:
		return s.conn.Write(ctx, q.Memory, 0, start)
	default:
		if s.window != nil {
			return errors.New("a window is lent already")
		}
		s.window, err = s.conn.Lend(ctx, s.scratch.All(), conn.RemoteRead|conn.RemoteWrite)
		if err == nil {
			a.Memory = s.window.Descriptor()
		}
	}
	return err
}
