package transfer

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/conn"
)

// maxSessionConns leaves a client room for connections that have died unnoticed.
const maxSessionConns = 16 * maxLinks

// session is what a server knows of one client, over all its links.
type session struct {
	token  token
	serial uint64
	conns  map[uint64]*accepted

	// noticing is held during OnNotice, whose notice may be repeated on another loop.
	noticing sync.Mutex
	// noticed is the number of the last notice that was given to OnNotice, and failed
	// has the latest of those from which that did not return.
	noticed uint64
	failed  []uint64
}

// accepted is the server's end of a connection.
type accepted struct {
	server *Server
	shard  *shard
	conn   *conn.Conn
	// ctx ends when the device has let go of the connection.
	ctx context.Context
	end context.CancelFunc
	// The Hello sets these.
	session *session
	number  uint64
	peer    Peer
	// fencing counts the Fences that wait for a connection to end.
	fencing atomic.Int32

	// mu is held during a copy, so that no grant ends in the middle of one.
	mu     sync.Mutex
	grants map[uint64]*grant
}

func (s *Server) accept(c *conn.Conn) {
	info := c.Info()
	a := &accepted{server: s, conn: c, peer: Peer{Addr: info.Remote, TLS: info.TLS}, grants: map[uint64]*grant{}}
	a.ctx, a.end = context.WithCancel(context.Background())
	c.SetValue(a)
	s.mu.Lock()
	defer s.mu.Unlock()
	a.shard = s.shards[c.Reactor()]
	a.shard.conns[a] = struct{}{}
}

func acceptedOf(c *conn.Conn) *accepted { return c.Value().(*accepted) }

// tell sends a message that answers nothing, from any goroutine.
func (a *accepted) tell(m message) {
	if errors.Is(a.conn.Send(m.encode()), conn.ErrBacklogFull) {
		go func() { _ = a.conn.SendWait(a.ctx, m.encode()) }()
	}
}

func (a *accepted) receive(b []byte) {
	m, err := parse(b)
	if err == nil {
		err = a.serve(m)
	}
	if err != nil {
		a.server.telemetry.logger().Warn("transfer client dropped", "remote", a.peer.Addr, "error", err)
		a.conn.Abort()
	}
}

func (a *accepted) serve(m message) error {
	if (m.kind == kindHello) != (a.session == nil) {
		return violation("a Hello must come first, and once")
	}
	switch m.kind {
	case kindHello:
		return a.hello(m)
	case kindOpen:
		return a.open(m)
	case kindClose:
		a.closeGrant(m.id)
	case kindSync:
		// The Writes that came before it have landed.
		a.answer(message{kind: kindAck, id: m.id})
	case kindGet, kindPut:
		return a.copySlice(m)
	case kindFence:
		return a.fence(m.id)
	case kindNotice:
		a.answer(message{kind: kindNoticed, id: m.id, code: a.notice(m)})
	default:
		return violation("a client sent a message of kind %d", m.kind)
	}
	return nil
}

// answer sends the one message that OnMessage always has room for. It fails only on a
// connection that is ending.
func (a *accepted) answer(m message) { _ = a.conn.Send(m.encode()) }

func (a *accepted) hello(m message) error {
	s, name := a.server, token(m.body)
	s.mu.Lock()
	defer s.mu.Unlock()
	current := s.sessions[name]
	if current == nil {
		if current, _ = s.idle.Peek(name); current == nil {
			s.serial++
			current = &session{token: name, serial: s.serial}
		}
		s.idle.Remove(name)
		current.conns, s.sessions[name] = map[uint64]*accepted{}, current
	}
	if current.conns[m.id] != nil || len(current.conns) == maxSessionConns {
		return violation("a connection's number is in use, or the client has too many")
	}
	a.session, a.number, a.peer.Credential = current, m.id, bytes.Clone(m.body[len(name):])
	current.conns[m.id] = a
	a.answer(message{kind: kindWelcome, ref: current.serial})
	a.askToLeave()
	return nil
}

func (a *accepted) closed(cause error) {
	a.end()
	s := a.server
	s.mu.Lock()
	defer s.mu.Unlock()
	if a.session != nil {
		s.noteFailure(cause)
		delete(a.session.conns, a.number)
		if len(a.session.conns) == 0 {
			delete(s.sessions, a.session.token)
			s.idle.Add(a.session.token, a.session)
		}
	}
	delete(a.shard.conns, a)
	s.checkDrained(a.shard)
}

// fence ends another connection of the same client, and confirms that once nothing
// more can land through it.
func (a *accepted) fence(number uint64) error {
	a.server.mu.Lock()
	confirmation, old := message{kind: kindFenced, id: number}, a.session.conns[number]
	a.server.mu.Unlock()
	if old == nil {
		a.answer(confirmation)
		return nil
	}
	if a.fencing.Add(1) > maxSessionConns {
		return violation("too many Fences")
	}
	old.conn.Abort()
	context.AfterFunc(old.ctx, func() {
		_ = a.conn.SendWait(a.ctx, confirmation.encode())
		a.fencing.Add(-1)
	})
	return nil
}

// notice delivers a notice unless another link has. A client sends them in order,
// and after a failover again from the first that is unanswered.
func (a *accepted) notice(m message) (status uint8) {
	onNotice, s := a.server.cfg.OnNotice, a.session
	s.noticing.Lock()
	defer s.noticing.Unlock()
	switch {
	case onNotice == nil:
		return statusNoNotices
	case m.ref != s.serial:
		return statusForgotten
	case m.id > s.noticed:
		// A panic ends the connection, and the notice comes again on another. A client
		// has no more than maxBatches to repeat.
		s.noticed, s.failed = m.id, append(s.failed[max(0, len(s.failed)-maxBatches):], m.id)
		onNotice(a.peer, m.body)
		s.failed = s.failed[:len(s.failed)-1]
	case slices.Contains(s.failed, m.id):
		return statusPanic
	}
	return statusOK
}
