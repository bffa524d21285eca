package transfer

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"time"
)

// maxSessionConns leaves a client room for connections that have died unnoticed.
const maxSessionConns = 16 * maxLinks

// session is what a server knows of one client, over all its links.
type session struct {
	token  token
	serial uint64
	conns  map[uint64]*accepted
	// peer is that of the latest link. Its Client is zero once the client is gone.
	peer    Peer
	saidBye bool
	// preparing counts the calls of Prepare for peer.Client.
	preparing *sync.WaitGroup

	// noticing is held during OnNotice, whose notice may be repeated on another loop.
	noticing sync.Mutex
	// noticed is the number of the last notice that was given to OnNotice, and failed
	// has the latest of those from which that did not return.
	noticed uint64
	failed  []uint64
}

func (s *Server) sessionOf(client token) *session {
	if s.sessions[client] != nil {
		return s.sessions[client]
	}
	found, _ := s.idle.Peek(client)
	if found == nil {
		found = &session{token: client, serial: s.nextSerial()}
	}
	s.idle.Remove(client)
	s.endAbsence(found)
	if found.peer.Client == 0 {
		found.peer.Client, found.preparing = s.nextSerial(), new(sync.WaitGroup)
	}
	found.conns, s.sessions[client] = map[uint64]*accepted{}, found
	return found
}

func (a *accepted) hello(m message) error {
	a.server.mu.Lock()
	defer a.server.mu.Unlock()
	s := a.server.sessionOf(token(m.body))
	if s.conns[m.id] != nil || len(s.conns) == maxSessionConns {
		return violation("a connection's number is in use, or the client has too many")
	}
	a.session, a.number = s, m.id
	a.conn.AllowDisconnect(false)
	a.peer.Client, a.peer.Credential = s.peer.Client, bytes.Clone(m.credential())
	s.conns[m.id], s.peer = a, a.peer
	a.tell(welcome(s.serial))
	a.askToLeave()
	return nil
}

func (a *accepted) leaveSession() {
	server, s := a.server, a.session
	delete(s.conns, a.number)
	if len(s.conns) > 0 {
		return
	}
	s.conns = nil
	delete(server.sessions, s.token)
	server.idle.Add(s.token, s)
	if s.saidBye || server.closed {
		server.gone(s)
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(server.cfg.GoneTimeout, func() {
		server.mu.Lock()
		defer server.mu.Unlock()
		if server.absent[s] == timer {
			server.gone(s)
		}
	})
	server.absent[s] = timer
}

func (s *Server) endAbsence(of *session) {
	if s.absent[of] != nil {
		s.absent[of].Stop()
		delete(s.absent, of)
	}
}

func (s *Server) gone(client *session) {
	s.endAbsence(client)
	peer, preparing := client.peer, client.preparing
	client.peer = Peer{}
	if s.cfg.OnGone == nil {
		return
	}
	s.running.Go(func() {
		// What a Prepare took afterwards would never be freed.
		preparing.Wait()
		_ = s.telemetry.isolate("OnGone", func() { s.cfg.OnGone(peer) })
	})
}

// fence ends another connection of the same client, and confirms that once nothing
// more can land through it.
func (a *accepted) fence(number uint64) error {
	a.server.mu.Lock()
	defer a.server.mu.Unlock()
	confirmation, old := message{kind: kindFenced, id: number}, a.session.conns[number]
	if old == nil {
		a.tell(confirmation)
		return nil
	}
	if a.fencing == maxSessionConns {
		return violation("too many Fences")
	}
	a.fencing++
	old.conn.Abort()
	context.AfterFunc(old.retired, func() {
		a.server.mu.Lock()
		defer a.server.mu.Unlock()
		a.fencing--
		a.tell(confirmation)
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
