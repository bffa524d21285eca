package transfer

import (
	"cmp"
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/metric"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// The delays before a link is dialled again: after a connection that had worked, and
// after a refusal.
const (
	quickRedial = 100 * time.Millisecond
	slowRedial  = time.Second
)

// LinkStats describes one of a client's links, over all its connections.
type LinkStats struct {
	// Addr is as it was given to Dial, and Device is the one last used to reach it.
	Addr, Device string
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

func newLink(c *Client, index int, addr string) *link {
	return &link{client: c, addr: addr, index: index, readLabels: linkLabels(addr, false), writeLabels: linkLabels(addr, true)}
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
	if len(c.cfg.Sources) > 0 {
		cfg.Source = c.cfg.Sources[l.index]
	}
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
	if wasUp {
		delay = quickRedial
	}
	l.redial = time.AfterFunc(delay, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.closed != nil {
			return
		}
		err := l.dial(context.Background())
		if err != nil {
			l.down(err, false)
		}
	})
}

func (l *link) close() {
	if l.redial != nil {
		l.redial.Stop()
	}
	k := l.current
	if k != nil && k.up {
		k.send(message{kind: kindBye})
	}
	switch {
	case k == nil:
	case k.up && len(k.slices) == 0:
		k.close(l.client.closed)
	case !errors.Is(k.err, errLeft) || !l.client.draining:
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
