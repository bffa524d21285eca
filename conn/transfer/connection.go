package transfer

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/rdmareactor/rdmareactor/conn"
)

// connection is the client's end of one connection of a link.
type connection struct {
	*link
	conn *conn.Conn
	info conn.Info
	// number names the connection to the server, and session is the server's number for
	// this client.
	number, session uint64
	// up lasts from the Welcome until the connection is known to be ending. err is the
	// cause if we ended it.
	up, welcomed bool
	err          error

	// leaving means that it serves only the batches up to lastBatch, and is then closed.
	leaving   bool
	lastBatch uint64

	quota  quota
	routes map[uint64]*route
	slices map[uint64]*slice
}

// abort ends the connection. Its slices stay until the device has let go of them.
func (k *connection) abort(cause error) {
	k.up, k.err = false, cmp.Or(k.err, cause)
	k.conn.Abort()
}

// sendFailed handles an error of Send or Post.
func (k *connection) sendFailed(err error) {
	if k.up = false; !errors.Is(err, net.ErrClosed) {
		k.abort(err)
	}
}

func (k *connection) send(m message) {
	if err := k.conn.Send(m.encode()); err != nil {
		k.sendFailed(err)
	}
}

func (k *connection) opened() {
	c := k.client
	k.info = k.conn.Info()
	id, tagged := strings.CutPrefix(string(k.info.PeerData), tag)
	if !tagged || len(id) < len(token{}) {
		k.abort(violation("it is not a transfer server of version 2"))
		return
	}
	if c.serverAddr == "" {
		c.server, c.serverAddr = token([]byte(id)), k.addr
	}
	if token([]byte(id)) != c.server {
		k.abort(fmt.Errorf("%w than the one first reached at %s", ErrDifferentServer, c.serverAddr))
		return
	}
	k.stats.Device = k.info.Device
	k.send(message{kind: kindHello, id: k.number, body: slices.Concat(c.token[:], c.cfg.Credential)})
}

func (k *connection) receive(b []byte) {
	if k.err != nil {
		return
	}
	m, err := parse(b)
	if err == nil {
		err = k.handle(m)
	}
	if err != nil {
		k.abort(err)
	}
}

func (k *connection) handle(m message) error {
	if (m.kind == kindWelcome) == k.welcomed {
		return violation("a Welcome must come first, and once")
	}
	switch m.kind {
	case kindWelcome:
		k.welcome(m.ref)
	case kindGrant, kindRefuse:
		return k.answered(m)
	case kindWithdrawn:
		if r := k.client.remotes[m.id]; r != nil {
			r.end(ErrWithdrawn)
		}
	case kindAck:
		return k.acknowledged(m)
	case kindFenced:
		k.client.fenced(m.id)
	case kindLeave:
		k.leave(m.code)
	case kindNoticed:
		k.client.notices.answered(m)
	default:
		return violation("the server sent a message of kind %d", m.kind)
	}
	return nil
}

func (k *connection) welcome(session uint64) {
	c := k.client
	k.up, k.welcomed, k.session = true, true, session
	for _, number := range c.fences {
		k.send(message{kind: kindFence, id: number})
	}
	c.askAll()
	c.linkChanged()
}

// ended moves the connection's work back to its transfers. The device has let go of
// our memory, but a Write that has left may be anywhere on its way.
func (k *connection) ended(cause error) {
	c := k.client
	k.up, cause = false, cmp.Or(k.err, cause)
	affected, wrote := map[*Transfer]struct{}{}, false
	for _, s := range k.slices {
		t := s.transfer
		k.remove(s)
		t.retry(s)
		affected[t], t.unfenced, wrote = struct{}{}, t.write, wrote || t.write
	}
	if wrote {
		c.fences = append(c.fences, k.number)
	}
	if k.welcomed {
		// Without a Write in doubt nobody waits for the answer, but the server still
		// frees what the connection held.
		for other := range c.liveConnections {
			other.send(message{kind: kindFence, id: k.number})
		}
	}
	for t := range affected {
		t.lostConnection(k.addr, cause)
	}
	c.notices.lost(k)
	k.down(cause, k.welcomed)
	c.askAll()
}

// fenced notes that the server has ended a connection.
func (c *Client) fenced(number uint64) {
	i := slices.Index(c.fences, number)
	if i < 0 {
		return
	}
	if c.fences = slices.Delete(c.fences, i, i+1); len(c.fences) == 0 {
		for t := range c.transfers {
			t.unfenced = false
			t.advance()
		}
	}
}
