package rpc

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// clientConn is a client's side of one connection. A lost one is replaced, never
// reopened, so that one can finish its calls while the next takes new ones.
// Client.mu guards it.
type clientConn struct {
	client *Client
	// The transport is zero until the connection is open.
	transport
	lastID uint64
	// active counts its calls in each lane.
	active [lanes]int
	// fromDial means that Dial reports the failure to connect.
	fromDial bool
	// retired means that the connection takes no new calls, and has a successor.
	retired bool
	direct  directClient

	// The loop alone writes these.
	gotReady             bool
	maxRequest, maxCalls int
	windows, resumable   bool
	// failure is why we aborted the connection.
	failure error
}

var errGoingAway = errors.New("the server is shutting down")

func (c *Client) newClientConn() *clientConn {
	cc := &clientConn{client: c}
	cc.direct.assist.Init(c.host.Loop())
	return cc
}

func (cc *clientConn) config() conn.Config {
	cfg := cc.client.cfg.Conn
	cfg.PrivateData, cfg.Reconnect = []byte(wire.Greeting), false
	cfg.OnOpen, cfg.OnMessage, cfg.OnClose, cfg.OnResume = cc.opened, cc.receive, cc.closed, cc.resumed
	cfg.OnWritable = func(*conn.Conn) { cc.Wake() }
	cfg.OnPeerDrain = func(*conn.Conn) { cc.retire(errGoingAway) }
	if !cc.fromDial {
		cfg.NoRetry, cfg.OnDialError = true, cc.client.dialFailed
	}
	return cfg
}

func (cc *clientConn) markRetiredLocked() {
	if !cc.retired {
		cc.retired = true
		cc.direct.stopWatching()
		cc.direct.assist.Recall()
		// No callback marks the very end of a connection.
		cc.client.pending.Go(func() { <-cc.conn.Done() })
	}
}

func (cc *clientConn) opened(nc *conn.Conn) {
	c, info := cc.client, nc.Info()
	err := wire.CheckGreeting(info.PeerData, "server")
	c.mu.Lock()
	cc.init(nc, &c.mu, c.budget, &c.cfg.Conn, c.pumpLocked)
	cc.windows, cc.resumable, c.dialling = info.Capabilities.Windows, info.Resumable, nil
	if c.ended != nil || err != nil {
		cc.retired = true
		_ = nc.Close()
	} else {
		c.conns[cc] = struct{}{}
	}
	if !cc.retired && len(c.cfg.Metadata) > 0 {
		cc.mux.SendNow(wire.Header{Kind: wire.KindHello}, wire.Metadata(c.cfg.Metadata).Append(nil))
	}
	c.mu.Unlock()
	if err != nil {
		c.end(violation(err))
	}
	if c.cfg.Conn.OnOpen != nil {
		c.cfg.Conn.OnOpen(nc)
	}
}

func (cc *clientConn) resumed(nc *conn.Conn, b conn.Break) {
	c := cc.client
	c.mu.Lock()
	c.announceLocked()
	c.mu.Unlock()
	if c.cfg.Conn.OnResume != nil {
		c.cfg.Conn.OnResume(nc, b)
	}
}

func (cc *clientConn) receive(_ *conn.Conn, m conn.Message) {
	var a mux.Arrival
	finished, err := cc.take(m.Bytes(), &a)
	switch {
	case err != nil:
		cc.abort(violation(err))
	case finished != nil:
		finished.report()
	case a.Kind == wire.KindGoAway:
		cc.retire(errGoingAway)
	}
}

// take returns the call that a frame finishes, if that is yet to be reported. An error
// means that the server has broken the protocol.
func (cc *clientConn) take(frame []byte, a *mux.Arrival) (finished *call, err error) {
	cc.mu.Lock()
	defer cc.mu.Unlock()
	err = cc.mux.Receive(frame, a)
	switch {
	case err != nil, a.Kind == 0:
	case cc.gotReady == (a.Kind == wire.KindReady):
		err = errors.New("a server must send Ready first, and once")
	case a.Call != nil:
		k := a.Call.Owner.(*call)
		var unreported bool
		unreported, err = k.receivedLocked(a)
		if unreported {
			finished = k
		}
	case a.Kind == wire.KindReady:
		err = cc.becomeReadyLocked(a)
	case a.Kind == wire.KindFatal:
		err = fmt.Errorf("the server ended the connection, saying %q", wire.Text(a.Body))
	case a.Kind != wire.KindGoAway:
		err = misplaced(a.Header)
	}
	a.Buffer.Free()
	return finished, err
}

// noteAnswerLocked tells the goroutine that reads the connection itself, if there is one.
func (cc *clientConn) noteAnswerLocked(k *call, size int) {
	d := &cc.direct
	if !d.assist.Stopped() {
		d.note(k == d.alone && size <= smallCall)
		d.alone = nil
		d.assist.Signal()
	}
}

// abort is for the loop.
func (cc *clientConn) abort(cause error) {
	cc.failure = cmp.Or[error](cc.failure, &conn.ClosedError{Cause: cause})
	cc.conn.Abort()
	cc.retire(cause)
}

func (cc *clientConn) becomeReadyLocked(a *mux.Arrival) error {
	c := cc.client
	maxCalls, _, err := wire.CutNumber(a.Body)
	if err != nil || maxCalls == 0 {
		return errors.New("a Ready allows no calls")
	}
	cc.gotReady, cc.maxRequest, cc.maxCalls = true, int(min(a.ID, wire.MaxBody)), int(min(maxCalls, int64(c.cfg.MaxCalls)))
	if !cc.retired {
		c.delays.Connected()
		c.ready, c.failing, c.hurrying, c.dialError = cc, false, false, nil
		c.announceLocked()
		c.pumpLocked()
	}
	return nil
}

// retire stops new calls and starts the successor. Closing once the old calls are
// over tells a server that is shutting down that no more are on their way.
func (cc *clientConn) retire(why error) {
	c := cc.client
	c.mu.Lock()
	if cc.retired {
		c.mu.Unlock()
		return
	}
	cc.markRetiredLocked()
	c.ready, c.lost, c.failing, c.hurrying = nil, why, !cc.gotReady, false
	c.announceLocked()
	cc.closeIfDrainedLocked()
	c.failQueueLocked()
	c.mu.Unlock()
	c.redial(why)
}

func (cc *clientConn) closeIfDrainedLocked() {
	if cc.retired && cc.mux.Len() == 0 {
		_ = cc.conn.Close()
	}
}

func (cc *clientConn) closed(nc *conn.Conn, err error) {
	c := cc.client
	cause := cmp.Or[error](cc.failure, err, &conn.ClosedError{Cause: errors.New("the server closed the connection")})
	cc.retire(cause)
	cc.failCalls(cause)
	if c.cfg.Conn.OnClose != nil {
		c.cfg.Conn.OnClose(nc, cmp.Or(cc.failure, err))
	}
}

func (cc *clientConn) failCalls(cause error) {
	c := cc.client
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.conns, cc)
	cc.direct.stopWatching()
	cc.broken = cause
	cc.Wake()
	c.sweepLocked(cc.mux.Len(), func(step func()) {
		for flow := range cc.mux.Calls() {
			k := flow.Owner.(*call)
			if k.bulkBuffers != nil {
				k.bulkBuffers.releaseLocked()
			}
			k.detachLocked()
			k.abandonLocked(cause)
			step()
		}
	})
}
