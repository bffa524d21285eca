package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"go.opentelemetry.io/otel/metric"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// The delays before a link is dialled again: after a connection that had worked,
// after a refusal, and for a pair of ports that has never worked.
const (
	quickRedial = 100 * time.Millisecond
	slowRedial  = time.Second
	pairRedial  = 30 * time.Second
)

// LinkStats describes one of a client's links, over all its connections.
type LinkStats struct {
	// Addr is as it was given to Dial, and Device is the one last used to reach it.
	Addr, Device string
	// PortPair is set for a link that the client has added, as in conn.Config.
	PortPair int
	// Err is why the link is down, and nil while it is up.
	Err error
	// BytesRead and BytesWritten count what has landed. BytesCopied is the part of
	// both that travelled as messages.
	BytesRead, BytesWritten, BytesCopied int64
}

// link is one address of the server, to which there is one connection at a time.
type link struct {
	client *Client
	addr   string
	index  int
	// source and portPair are as in conn.Config.
	source   string
	portPair int
	// current is nil between connections, when redial is running.
	current *connection
	redial  *time.Timer
	// err is why the last connection or dial ended. refused means that it never came up.
	err     error
	refused bool
	// proven means that the address has led to the client's server.
	proven bool
	// Until probationEnds the link is suspect. probation is how long that last was.
	probationEnds time.Time
	probation     time.Duration

	stats                   LinkStats
	readLabels, writeLabels metric.AddOption
}

func (c *Client) addLink(addr, source string, portPair int) *link {
	name := addr
	if portPair != 0 {
		name = fmt.Sprintf("%s pair %d", addr, portPair)
	}
	l := &link{
		client: c, addr: addr, index: len(c.links), source: source, portPair: portPair,
		readLabels: linkLabels(name, false), writeLabels: linkLabels(name, true),
	}
	c.links = append(c.links, l)
	return l
}

// addPortPairs gives a client with one address a link on each other pair of ports.
func (l *link) addPortPairs(taken, pairs int) {
	c := l.client
	for pair := 1; pair <= pairs && len(c.links) < maxLinks; pair++ {
		if pair != taken {
			c.addLink(l.addr, l.source, pair).dialAgain()
		}
	}
}

// live returns the link's connection if that can take work.
func (l *link) live() *connection {
	if l.current != nil && l.current.up {
		return l.current
	}
	return nil
}

func (l *link) problem() error {
	switch {
	case l.live() != nil:
		return nil
	case l.current != nil:
		return cmp.Or(l.current.err, l.current.conn.LastDialError(), l.err, conn.ErrNotConnected)
	}
	return cmp.Or(l.err, conn.ErrNotConnected)
}

func (l *link) dial(ctx context.Context) (err error) {
	c := l.client
	k := &connection{link: l, number: c.nextSerial(), quota: quota{limit: minQuota}, routes: map[uint64]*route{}, slices: map[uint64]*slice{}}
	cfg := c.cfg.Conn
	cfg.Source, cfg.PortPair = l.source, l.portPair
	// Most pairs may be ones that no cable joins.
	cfg.NoRetry = l.portPair != 0
	cfg.OnOpen = func(*conn.Conn) { c.onLoop(k.opened) }
	cfg.OnMessage = func(_ *conn.Conn, m conn.Message) { c.onLoop(func() { k.receive(m.Bytes()) }) }
	cfg.OnClose = func(_ *conn.Conn, err error) { c.onLoop(func() { k.ended(cmp.Or(err, conn.ErrClosed)) }) }
	// A server says by a Leave when it wants the connection closed.
	cfg.OnPeerDrain = func(*conn.Conn) {}
	cfg.OnDialError = func(_ *conn.Conn, err *conn.DialError) { c.onLoop(func() { k.ended(err) }) }
	k.conn, err = conn.Start(ctx, c.reactor, l.addr, cfg)
	if err == nil {
		l.current = k
	}
	return err
}

// down follows the end of a connection or of a dial.
func (l *link) down(cause error, wasUp bool) {
	c := l.client
	l.current, l.err, l.refused = nil, cause, !wasUp
	if c.closed == nil && errors.Is(cause, reactor.ErrClosed) {
		c.shutDown(reactor.ErrClosed)
		return
	}
	c.linkChanged()
	if c.closed != nil {
		return
	}
	delay := slowRedial
	switch {
	case wasUp:
		delay = quickRedial
	case l.portPair != 0 && !l.proven:
		delay = pairRedial
	}
	l.redial = time.AfterFunc(delay, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.closed == nil {
			l.dialAgain()
		}
	})
}

// dialAgain is dial where no caller waits for its error.
func (l *link) dialAgain() {
	err := l.dial(context.Background())
	if err != nil {
		l.down(err, false)
	}
}

func (l *link) close() {
	if l.redial != nil {
		l.redial.Stop()
	}
	k := l.current
	if k == nil || k.err != nil {
		// One that is closing must go on, or its server's shutdown would count it as lost.
		return
	}
	greeted := !k.helloAt.IsZero()
	if greeted {
		k.send(message{kind: kindBye})
	}
	if greeted && len(k.slices) == 0 {
		k.close(l.client.closed)
	} else {
		k.abort(l.client.closed)
	}
}

func (l *link) count(s *slice) {
	total, labels := &l.stats.BytesRead, l.readLabels
	if s.transfer.write {
		total, labels = &l.stats.BytesWritten, l.writeLabels
	}
	*total += int64(s.size)
	if s.copied {
		l.stats.BytesCopied += int64(s.size)
	}
	l.client.bytes.Add(context.Background(), int64(s.size), labels)
}
