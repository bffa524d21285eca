package transfer

import (
	"bytes"
	"context"
	"sync"
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/conn"
)

// maxSessionConns leaves a client room for connections that have died unnoticed.
const maxSessionConns = 16 * maxLinks

// session is what a server knows of one client, over all its links. It is for the
// loop alone.
type session struct {
	token  token
	serial uint64
	conns  map[uint64]*accepted
	// noticed is the number of the last notice that was delivered.
	noticed uint64
}

// accepted is the server's end of a connection.
type accepted struct {
	server *Server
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

func newAccepted(s *Server, c *conn.Conn) *accepted {
	info := c.Info()
	a := &accepted{server: s, conn: c, peer: Peer{Addr: info.Remote, TLS: info.TLS}, grants: map[uint64]*grant{}}
	a.ctx, a.end = context.WithCancel(context.Background())
	return a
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
	current := s.sessions[name]
	if current == nil {
		if current, _ = s.idle.Peek(name); current == nil {
			s.sessionSerial++
			current = &session{token: name, serial: s.sessionSerial}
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
	return nil
}

func (a *accepted) closed() {
	a.end()
	if a.session == nil {
		return
	}
	if delete(a.session.conns, a.number); len(a.session.conns) == 0 {
		a.session.conns = nil
		delete(a.server.sessions, a.session.token)
		a.server.idle.Add(a.session.token, a.session)
	}
}

// fence ends another connection of the same client, and confirms that once nothing
// more can land through it.
func (a *accepted) fence(number uint64) error {
	confirmation, old := message{kind: kindFenced, id: number}, a.session.conns[number]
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
	switch onNotice := a.server.cfg.OnNotice; {
	case onNotice == nil:
		return statusNoNotices
	case m.ref != a.session.serial:
		return statusForgotten
	case m.id > a.session.noticed:
		a.session.noticed = m.id
		onNotice(a.peer, m.body)
	}
	return statusOK
}
