package transfer

import (
	"cmp"
	"container/list"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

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
	helloAt         time.Time
	// up lasts from the Welcome until the connection is known to be ending. err is the
	// cause if we ended it.
	up, welcomed bool
	err          error
	// leaving means that it serves only the batches up to lastBatch, and is then closed.
	leaving   bool
	lastBatch uint64

	routes map[uint64]*route
	// lent holds the routes that have keys, the latest used last. windows counts those keys.
	lent    list.List
	windows int
	// opening and lending count the Opens and Lends that are unanswered.
	opening, lending int

	queues queues
	slices map[uint64]*slice
	quota  quota
	// loading is the cost of the slices that wait for a disk, and so not for the link.
	loading int
	// reading counts the slices whose RDMA Reads are unfinished.
	reading int
	// abandoned counts the slices whose answers are to be ignored.
	abandoned int
	// lateSince is the client's serial when the connection was first found late. pinged
	// is the id of the last Sync that tests it, and ponged that of the last answer.
	lateSince, pinged, ponged uint64
}

// abort ends the connection. Its slices stay until the device has let go of them.
func (k *connection) abort(cause error) {
	k.up, k.err = false, cmp.Or(k.err, cause)
	k.conn.Abort()
}

// close ends a connection that has no slice.
func (k *connection) close(cause error) {
	k.up, k.err = false, cause
	_ = k.conn.Close()
}

// sendFailed handles an error of Send or Post.
func (k *connection) sendFailed(err error) {
	k.up = false
	if !errors.Is(err, net.ErrClosed) {
		k.abort(err)
	}
}

func (k *connection) send(m message) { k.sendEncoded(m.encode()) }

func (k *connection) sendEncoded(b []byte) {
	err := k.trySend(b)
	if err != nil {
		k.sendFailed(err)
	}
}

// trySend keeps a message from waiting for Reads, which would leave the link idle for a
// round trip. None is about a slice in flight. Without Reads, Send packs many into a frame.
func (k *connection) trySend(b []byte) error {
	if k.reading == 0 {
		return k.conn.Send(b)
	}
	return k.conn.Post(conn.Op{Kind: conn.OpSend, Header: b, PassReads: true})
}

func (k *connection) opened() {
	c := k.client
	k.info = k.conn.Info()
	err := k.identify()
	if err != nil {
		k.abort(err)
		return
	}
	k.stats.Device, k.helloAt = k.info.Device, time.Now()
	k.send(hello(k.number, c.token, c.cfg.Credential))
}

// identify checks which server has answered. An address that has led to ours, and now
// leads to another while no link reaches ours, shows that the server has restarted.
func (k *connection) identify() error {
	c := k.client
	id, tagged := strings.CutPrefix(string(k.info.PeerData), tag)
	if !tagged || len(id) < len(token{}) {
		return violation("it is not a transfer server of version 2")
	}
	server := token([]byte(id))
	switch {
	case c.serverAddr == "":
		c.server, c.serverAddr = server, k.addr
	case server == c.server:
	case k.proven && c.preferred() == nil:
		k.adopt(server)
	default:
		return fmt.Errorf("%w than the one first reached at %s", ErrDifferentServer, c.serverAddr)
	}
	k.proven = true
	return nil
}

// adopt ends all that belonged to the server's earlier run.
func (k *connection) adopt(server token) {
	c := k.client
	c.server, c.serverAddr, c.serverLeaving, c.fences = server, k.addr, nil, nil
	for _, l := range c.links {
		if l.current != nil && l.current != k && !l.current.helloAt.IsZero() {
			l.current.abort(ErrRestarted)
		}
	}
	for t := range c.transfers {
		t.giveUp(ErrRestarted)
	}
	for r := range c.remotes {
		if r.call == nil {
			r.close(ErrRestarted)
		}
	}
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
	case kindKeys:
		return k.gotKeys(m)
	case kindReplaced, kindWithdrawn:
		k.outdated(m)
	case kindAck:
		return k.acknowledged(m)
	case kindFenced:
		k.client.fenced(m.id)
	case kindListed:
		return k.listed(m)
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
	k.up, k.welcomed, k.session, k.quota.greeting = true, true, session, time.Since(k.helloAt)
	for _, number := range c.fences {
		k.send(message{kind: kindFence, id: number})
	}
	k.enqueueAll()
	if !c.wasUp && len(c.links) == 1 && k.info.Pairing != nil {
		k.addPortPairs(k.info.Pairing.Pair, k.info.Pairing.Pairs)
	}
	c.wasUp = true
	c.linkChanged()
}

// ended moves the connection's work back to its transfers. The device has let go of
// our memory, but a Write that has left may be anywhere on its way.
func (k *connection) ended(cause error) {
	c := k.client
	k.up, cause = false, cmp.Or(k.err, cause)
	affected, wrote := map[*Transfer]struct{}{}, false
	for _, s := range k.slices {
		k.remove(s)
		if s.abandoned {
			continue
		}
		t := s.transfer
		t.retry(s)
		affected[t] = struct{}{}
		if t.write && !s.loading {
			t.unfenced, wrote = true, true
		}
	}
	if wrote {
		c.fences = append(c.fences, k.number)
	}
	if k.welcomed && !errors.Is(cause, errLeft) {
		// Without a Write in doubt nobody waits for the answer, but the server still
		// frees what the connection held.
		for other := range c.liveConnections {
			other.send(message{kind: kindFence, id: k.number})
		}
	}
	for t := range affected {
		t.lostConnection(k.addr, cause)
	}
	for b := range c.opening {
		if k.routes[b.handle] != nil {
			c.unasked.Push(b)
		}
	}
	c.notices.lost(k)
	k.down(cause, k.welcomed)
}

// fenced notes that the server has ended a connection.
func (c *Client) fenced(number uint64) {
	i := slices.Index(c.fences, number)
	if i < 0 {
		return
	}
	c.fences = slices.Delete(c.fences, i, i+1)
	if len(c.fences) > 0 {
		return
	}
	for t := range c.transfers {
		t.unfenced = false
		t.advance()
	}
}
