package rpc

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// link is a client's side of one connection. A lost one is replaced, never
// reopened, so that one can finish its calls while the next takes new ones.
// Client.mu guards it.
type link struct {
	client *Client
	out    outbox
	calls  map[uint64]*call
	// fromDial means that Dial reports the failure to connect.
	fromDial bool
	// retired means that the link takes no new calls, and has a successor.
	retired bool
	direct  directLink

	// The loop alone writes these.
	gotReady                      bool
	maxRequest, maxMessage        int
	windows, resumable, encrypted bool
	// failure is why we aborted the connection.
	failure error
}

var errGoingAway = errors.New("the server is shutting down")

func (c *Client) newLink() *link {
	l := &link{client: c, calls: make(map[uint64]*call)}
	l.direct.guest.Init(c.host.Loop())
	return l
}

// config with reconnect set also waits for a name, an address or a device to appear.
func (l *link) config(reconnect bool) conn.Config {
	cfg := l.client.cfg.Conn
	cfg.PrivateData, cfg.Reconnect, cfg.NoRetry = []byte(wire.Hello), reconnect, cfg.NoRetry && !reconnect
	cfg.OnOpen, cfg.OnMessage, cfg.OnWritable = l.opened, l.receive, l.writable
	cfg.OnClose, cfg.OnDialError = l.closed, l.dialFailed
	// A server that drains sends GoAway, and the link closes when its calls have finished.
	cfg.OnPeerDrain = func(*conn.Conn) { l.retire(errGoingAway) }
	return cfg
}

func (l *link) adoptLocked(nc *conn.Conn) {
	l.out.conn, l.client.links[l] = nc, struct{}{}
}

func (l *link) markRetiredLocked() {
	if !l.retired {
		l.retired = true
		l.direct.stopWatching()
		l.direct.guest.Recall()
		// No callback marks the very end of a connection.
		l.client.conns.Go(func() { <-l.out.conn.Done() })
	}
}

func (l *link) opened(nc *conn.Conn) {
	c, info := l.client, nc.Info()
	err := wire.CheckWelcome(info.PeerData)
	c.mu.Lock()
	l.maxMessage, l.windows = info.MaxMessageSize, info.Capabilities.Windows
	l.resumable, l.encrypted = info.Resumable, info.TLS != nil
	if c.ended != nil {
		l.retired = true
		nc.Abort()
	} else if l.out.conn == nil {
		l.adoptLocked(nc)
	}
	c.mu.Unlock()
	if err != nil {
		nc.Abort()
		c.end(violation(err))
	}
}

func (l *link) dialFailed(_ *conn.Conn, err *conn.DialError) {
	if !l.fromDial {
		l.client.end(err)
	}
}

func (l *link) receive(_ *conn.Conn, m conn.Message) {
	h, rest, err := wire.Parse(m.Bytes())
	switch {
	case err != nil:
	case l.gotReady == (h.Kind == wire.KindReady):
		err = errors.New("a server must send Ready first, and once")
	case h.Kind == wire.KindReply:
		err = l.replied(h, rest)
	case h.Kind == wire.KindFailure:
		err = l.failed(h, rest)
	case h.Kind == wire.KindData || h.Kind == wire.KindCredit || h.Kind == wire.KindHeader || h.Kind == wire.KindTrailer:
		err = l.continued(h, rest)
	case h.Kind == wire.KindReady:
		l.becomeReady(int(min(h.ID, uint64(l.maxMessage))))
	case h.Kind == wire.KindGoAway:
		l.retire(errGoingAway)
	case h.Kind == wire.KindFatal:
		err = fmt.Errorf("the server ended the connection, saying %q", wire.Text(rest))
	default:
		err = fmt.Errorf("a server sent a frame of kind %d", h.Kind)
	}
	if err != nil {
		l.abort(violation(err))
	}
}

// abort is for the loop.
func (l *link) abort(cause error) {
	l.failure = cmp.Or[error](l.failure, &conn.ClosedError{Cause: cause})
	l.out.conn.Abort()
	l.retire(cause)
}

func (l *link) becomeReady(maxRequest int) {
	c := l.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if l.gotReady, l.maxRequest = true, maxRequest; !l.retired {
		c.delays.Connected()
		c.ready, c.dialling, c.failing = l, nil, false
		c.announceLocked()
		c.pumpLocked()
	}
}

func (l *link) writable(nc *conn.Conn) {
	c := l.client
	c.mu.Lock()
	defer c.mu.Unlock()
	for range stepSize {
		// A client's frames have no Done.
		if moved, _, _ := l.out.postNext(); !moved {
			c.pumpLocked()
			return
		}
	}
	c.host.Loop().Post(func() { l.writable(nc) })
}

// retire stops new calls and starts the successor. Closing once the old calls are
// over tells a server that is shutting down that no more are on their way.
func (l *link) retire(why error) {
	c := l.client
	c.mu.Lock()
	if l.retired {
		c.mu.Unlock()
		return
	}
	l.markRetiredLocked()
	c.ready, c.dialling, c.lost, c.failing = nil, nil, why, !l.gotReady
	c.announceLocked()
	l.closeIfDrainedLocked()
	c.failQueueLocked()
	c.mu.Unlock()
	c.redial(why)
}

func (l *link) closeIfDrainedLocked() {
	if l.retired && len(l.calls) == 0 {
		_ = l.out.conn.Close()
	}
}

func (l *link) closed(nc *conn.Conn, err error) {
	_ = nc.Close()
	c := l.client
	err = cmp.Or[error](l.failure, err, &conn.ClosedError{Cause: errors.New("the server closed the connection")})
	l.retire(err)
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.links, l)
	l.direct.stopWatching()
	l.out.held = fifo.Queue[conn.Op]{}
	c.sweepLocked(len(l.calls), func(step func()) {
		for _, k := range l.calls {
			if k.loan != nil {
				k.loan.releaseLocked()
			}
			k.detachLocked()
			k.abandonLocked(err)
			step()
		}
	})
}
