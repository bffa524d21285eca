package transfer

import (
	"context"
	"errors"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// How many goroutines one connection may have for each kind of work that can block.
const (
	maxOpeners = 1024
	maxLenders = 4
	maxCopiers = 8
)

// accepted is the server's end of a connection.
type accepted struct {
	server *Server
	shard  *shard
	conn   *conn.Conn
	// ctx ends when the device has let go of the connection, and retired when no Put
	// of it can land either.
	ctx, retired context.Context
	end, retire  context.CancelFunc
	// putting is held for reading while the bytes of a Put land.
	putting                            sync.RWMutex
	openers, lenders, copiers, listers workers
	// The Hello sets these.
	session *session
	number  uint64
	peer    Peer

	grants map[uint64]*grant
	// fencing counts the Fences that wait for a connection to end.
	fencing int
	// outbox holds what found the backlog full. No request is delivered meanwhile.
	outbox fifo.Queue[[]byte]
}

func (s *Server) accept(c *conn.Conn) {
	info := c.Info()
	a := &accepted{
		server: s, conn: c, peer: Peer{Addr: info.Remote, TLS: info.TLS}, grants: map[uint64]*grant{},
		openers: workers{limit: maxOpeners}, lenders: workers{limit: maxLenders}, copiers: workers{limit: maxCopiers}, listers: workers{limit: 1},
	}
	a.ctx, a.end = context.WithCancel(context.Background())
	a.retired, a.retire = context.WithCancel(context.Background())
	c.SetValue(a)
	c.AllowDisconnect(true)
	s.running.Add(1)
	s.mu.Lock()
	defer s.mu.Unlock()
	a.shard = s.shards[c.Reactor()]
	a.shard.conns[a] = struct{}{}
}

func acceptedOf(c *conn.Conn) *accepted { return c.Value().(*accepted) }

func (a *accepted) receive(raw conn.Message) {
	m, err := parse(raw.Bytes())
	switch {
	case err != nil:
	case (m.kind == kindHello) != (a.session == nil):
		err = violation("a Hello must come first, and once")
	case m.kind == kindGet, m.kind == kindPut, m.kind == kindLoad:
		err = a.queueSlice(raw.Retain())
	default:
		err = a.serve(m)
	}
	if err != nil {
		a.drop(err)
	}
}

func (a *accepted) drop(cause error) {
	a.server.telemetry.logger().Warn("transfer client dropped", "remote", a.peer.Addr, "error", cause)
	a.conn.Abort()
}

func (a *accepted) serve(m message) error {
	switch m.kind {
	case kindHello:
		return a.hello(m)
	case kindSync:
		// The Writes that came before it have landed.
		a.answer(message{kind: kindAck, id: m.id})
	case kindFence:
		return a.fence(m.id)
	case kindNotice:
		a.answer(message{kind: kindNoticed, id: m.id, code: a.notice(m)})
	case kindList:
		prefix := string(m.body)
		return a.offload(&a.listers, func() { a.list(m.id, prefix) })
	default:
		a.server.mu.Lock()
		defer a.server.mu.Unlock()
		return a.serveLocked(m)
	}
	return nil
}

func (a *accepted) serveLocked(m message) error {
	g := a.grants[m.id]
	switch m.kind {
	case kindOpen:
		return a.open(m)
	case kindClose:
		// Its Open may have been refused meanwhile.
		if g != nil {
			g.end()
		}
	case kindLend, kindReturn:
		if g == nil || g.access == 0 || g.lent != (m.kind == kindReturn) {
			return violation("keys were asked for, or returned, out of turn")
		}
		if m.kind == kindLend {
			return g.lend()
		}
		g.revoke()
	case kindBye:
		a.session.saidBye = true
	default:
		return violation("a client sent a message of kind %d", m.kind)
	}
	return nil
}

var errTooManyRequests = violation("too many requests are waiting")

func (a *accepted) offload(to *workers, job func()) error {
	if !to.add(job) {
		return errTooManyRequests
	}
	a.conn.Reactor().Yield()
	return nil
}

// answer sends the one message that OnMessage always has room for. It fails only on a
// connection that is ending.
func (a *accepted) answer(m message) { _ = a.conn.Send(m.encode()) }

// tell sends messages in order, from any goroutine that holds the server's lock.
func (a *accepted) tell(m message) {
	if a.ctx.Err() != nil {
		return
	}
	b := m.encode()
	if a.outbox.Len() > 0 || errors.Is(a.conn.Send(b), conn.ErrBacklogFull) {
		a.outbox.Push(b)
	}
}

func (a *accepted) flush() {
	a.server.mu.Lock()
	defer a.server.mu.Unlock()
	for a.outbox.Len() > 0 && !errors.Is(a.conn.Send(*a.outbox.Front()), conn.ErrBacklogFull) {
		a.outbox.Pop()
	}
	a.outbox.Trim()
}

// closed leaves the rest to a goroutine, because a Put may be in the middle of a page fault.
func (a *accepted) closed(cause error) {
	a.end()
	go func() {
		s := a.server
		defer s.running.Done()
		a.putting.Lock()
		defer a.putting.Unlock()
		s.mu.Lock()
		defer s.mu.Unlock()
		for _, g := range a.grants {
			g.end()
		}
		if a.session != nil {
			s.noteFailure(cause)
			a.leaveSession()
		}
		a.retire()
		delete(a.shard.conns, a)
		s.checkDrained(a.shard)
	}()
}
