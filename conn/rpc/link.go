package rpc

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// link is a client's side of one connection. A lost one is replaced, never
// reopened, so that one can finish its calls while the next takes new ones.
// Client.mu guards it.
type link struct {
	client *Client
	// The transport is zero until the connection is open.
	transport
	lastID uint64
	// active counts its calls in each lane.
	active [lanes]int
	// fromDial means that Dial reports the failure to connect.
	fromDial bool
	// retired means that the link takes no new calls, and has a successor.
	retired bool
	direct  directLink

	// The loop alone writes these.
	gotReady             bool
	maxRequest, maxCalls int
	windows, resumable   bool
	// failure is why we aborted the connection.
	failure error
}

var errGoingAway = errors.New("the server is shutting down")

func (c *Client) newLink() *link {
	l := &link{client: c}
	l.direct.guest.Init(c.host.Loop())
	return l
}

func (l *link) config() conn.Config {
	cfg := l.client.cfg.Conn
	cfg.PrivateData, cfg.Reconnect = []byte(wire.Greeting), false
	cfg.OnOpen, cfg.OnMessage, cfg.OnClose, cfg.OnResume = l.opened, l.receive, l.closed, l.resumed
	cfg.OnWritable = func(*conn.Conn) { l.Wake() }
	cfg.OnPeerDrain = func(*conn.Conn) { l.retire(errGoingAway) }
	if !l.fromDial {
		cfg.NoRetry, cfg.OnDialError = true, l.client.dialFailed
	}
	return cfg
}

func (l *link) markRetiredLocked() {
	if !l.retired {
		l.retired = true
		l.direct.stopWatching()
		l.direct.guest.Recall()
		// No callback marks the very end of a connection.
		l.client.conns.Go(func() { <-l.conn.Done() })
	}
}

func (l *link) opened(nc *conn.Conn) {
	c, info := l.client, nc.Info()
	err := wire.CheckGreeting(info.PeerData, "server")
	c.mu.Lock()
	l.init(nc, &c.mu, c.budget, &c.cfg.Conn, c.pumpLocked)
	l.windows, l.resumable, c.dialling = info.Capabilities.Windows, info.Resumable, nil
	if c.ended != nil || err != nil {
		l.retired = true
		_ = nc.Close()
	} else {
		c.links[l] = struct{}{}
	}
	if !l.retired && len(c.cfg.Metadata) > 0 {
		l.mux.SendNow(wire.Header{Kind: wire.KindHello}, wire.Metadata(c.cfg.Metadata).Append(nil))
	}
	c.mu.Unlock()
	if err != nil {
		c.end(violation(err))
	}
	if c.cfg.Conn.OnOpen != nil {
		c.cfg.Conn.OnOpen(nc)
	}
}

func (l *link) resumed(nc *conn.Conn, b conn.Break) {
	c := l.client
	c.mu.Lock()
	c.announceLocked()
	c.mu.Unlock()
	if c.cfg.Conn.OnResume != nil {
		c.cfg.Conn.OnResume(nc, b)
	}
}

func (l *link) receive(_ *conn.Conn, m conn.Message) {
	var a mux.Arrival
	finished, err := l.take(m.Bytes(), &a)
	switch {
	case err != nil:
		l.abort(violation(err))
	case finished != nil:
		finished.callBack()
	case a.Kind == wire.KindGoAway:
		l.retire(errGoingAway)
	}
}

// take returns the call of Go that a frame finishes, if any. An error means that the server
// has broken the protocol.
func (l *link) take(frame []byte, a *mux.Arrival) (finished *call, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	err = l.mux.Receive(frame, a)
	switch {
	case err != nil, a.Kind == 0:
	case l.gotReady == (a.Kind == wire.KindReady):
		err = errors.New("a server must send Ready first, and once")
	case a.Call != nil:
		k := a.Call.Owner.(*call)
		var callback bool
		callback, err = k.receivedLocked(a)
		if callback {
			finished = k
		}
	case a.Kind == wire.KindReady:
		err = l.becomeReadyLocked(a)
	case a.Kind == wire.KindFatal:
		err = fmt.Errorf("the server ended the connection, saying %q", wire.Text(a.Body))
	case a.Kind != wire.KindGoAway:
		err = misplaced(a.Header)
	}
	a.Buffer.Free()
	return finished, err
}

// noteAnswerLocked tells the goroutine that reads the connection itself, if there is one.
func (l *link) noteAnswerLocked(k *call, size int) {
	d := &l.direct
	if !d.guest.Stopped() {
		d.note(k == d.alone && size <= smallCall)
		d.alone = nil
		d.guest.Signal()
	}
}

// abort is for the loop.
func (l *link) abort(cause error) {
	l.failure = cmp.Or[error](l.failure, &conn.ClosedError{Cause: cause})
	l.conn.Abort()
	l.retire(cause)
}

func (l *link) becomeReadyLocked(a *mux.Arrival) error {
	c := l.client
	maxCalls, _, err := wire.CutNumber(a.Body)
	if err != nil || maxCalls == 0 {
		return errors.New("a Ready allows no calls")
	}
	l.gotReady, l.maxRequest, l.maxCalls = true, int(min(a.ID, wire.MaxBody)), int(min(maxCalls, int64(c.cfg.MaxCalls)))
	if !l.retired {
		c.delays.Connected()
		c.ready, c.failing, c.hurrying, c.dialError = l, false, false, nil
		c.announceLocked()
		c.pumpLocked()
	}
	return nil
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
	c.ready, c.lost, c.failing, c.hurrying = nil, why, !l.gotReady, false
	c.announceLocked()
	l.closeIfDrainedLocked()
	c.failQueueLocked()
	c.mu.Unlock()
	c.redial(why)
}

func (l *link) closeIfDrainedLocked() {
	if l.retired && l.mux.Len() == 0 {
		_ = l.conn.Close()
	}
}

func (l *link) closed(nc *conn.Conn, err error) {
	c := l.client
	cause := cmp.Or[error](l.failure, err, &conn.ClosedError{Cause: errors.New("the server closed the connection")})
	l.retire(cause)
	l.failCalls(cause)
	if c.cfg.Conn.OnClose != nil {
		c.cfg.Conn.OnClose(nc, cmp.Or(l.failure, err))
	}
}

func (l *link) failCalls(cause error) {
	c := l.client
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.links, l)
	l.direct.stopWatching()
	l.broken = cause
	l.Wake()
	c.sweepLocked(l.mux.Len(), func(step func()) {
		for flow := range l.mux.Calls() {
			k := flow.Owner.(*call)
			if k.loan != nil {
				k.loan.releaseLocked()
			}
			k.detachLocked()
			k.abandonLocked(cause)
			step()
		}
	})
}
