package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/rdmareactor/rdmareactor/conn"
)

const (
	// retryTime lets a client start a little before its server.
	retryTime = 3 * time.Second
	// inboxSize is the most answers that any check has outstanding.
	inboxSize = 256
)

var errServerClosed = errors.New("the server closed the connection")

// clientConn is one of a client's connections, with calls that wait within the limit.
type clientConn struct {
	*conn.Conn
	settings
	id    uint64
	inbox chan *conn.Retained
}

// dial opens a connection to a service. Its messages go to onMessage, or if that is
// nil to receive.
func (c *client) dial(ctx context.Context, to service, onMessage func(*conn.Conn, conn.Message)) (*clientConn, error) {
	l := &clientConn{settings: c.settings, id: rand.Uint64(), inbox: make(chan *conn.Retained, inboxSize)}
	cfg := conn.Config{
		PrivateData: hello{to, l.id}.encode(), OnMessage: onMessage, MaxBacklog: 2 * maxInFlight,
		PortPair: c.portPair, NoRetry: c.portPair != 0,
		Source: c.source, HandshakeTimeout: c.timeout, HeartbeatTimeout: c.timeout,
		Backoff: func() backoff.BackOff {
			return backoff.NewExponentialBackOff(backoff.WithInitialInterval(50*time.Millisecond), backoff.WithMaxElapsedTime(retryTime))
		},
	}
	if onMessage == nil {
		cfg.OnMessage = l.deliver
	}
	switch to {
	case serviceControl:
		cfg.MaxMessageSize = maxReply
	case servicePing:
		cfg.MaxMessageSize = maxPing
	case serviceEcho, serviceDiscard:
	}
	// The handshake's own timeout comes first, and names the step.
	ctx, cancel := context.WithTimeout(ctx, c.timeout+retryTime)
	defer cancel()
	var err error
	l.Conn, err = conn.Dial(ctx, c.r, c.addr.String(), cfg)
	if err != nil {
		return nil, err
	}
	err = checkGreeting(l.Info().PeerData)
	if err != nil {
		l.Abort()
		return nil, err
	}
	return l, nil
}

func (l *clientConn) deliver(c *conn.Conn, m conn.Message) {
	if len(l.inbox) == inboxSize {
		c.Abort()
		return
	}
	l.inbox <- m.Retain()
}

// ended tells why the connection has ended, which no check expects.
func (l *clientConn) ended() error { return cmp.Or(l.Err(), errServerClosed) }

// receive gives the next message to use, allowing time for this many bytes.
func (l *clientConn) receive(ctx context.Context, bytes int, use func([]byte) error) error {
	return l.await(ctx, bytes, func(ctx context.Context) error {
		var m *conn.Retained
		select {
		case m = <-l.inbox:
		case <-ctx.Done():
			return ctx.Err()
		case <-l.Done():
			if len(l.inbox) == 0 {
				return l.ended()
			}
			m = <-l.inbox
		}
		defer m.Release()
		return use(m.Bytes())
	})
}

// expect wants the next message to be an echo of sent.
func (l *clientConn) expect(ctx context.Context, sent []byte) error {
	return l.receive(ctx, 2*len(sent), func(got []byte) error { return compare(got, sent) })
}

func (l *clientConn) echo(ctx context.Context, message []byte) error {
	err := l.Send(message)
	if err != nil {
		return err
	}
	return l.expect(ctx, message)
}

func (l *clientConn) do(ctx context.Context, op conn.Op) error {
	bytes := 0
	for _, s := range op.Local {
		bytes += s.Len()
	}
	return l.await(ctx, bytes, func(ctx context.Context) error { return l.Do(ctx, op) })
}

// serverError is a request's failure, in the server's words.
type serverError struct{ text, advice string }

func (e *serverError) Error() string { return "the server says: " + e.text }

func (l *clientConn) call(ctx context.Context, q request) (reply, error) {
	return l.callWith(ctx, q, conn.Op{})
}

// callWith sends the request as the header of op.
func (l *clientConn) callWith(ctx context.Context, q request, op conn.Op) (a reply, err error) {
	op.Kind = conn.OpSend
	op.Header, _ = json.Marshal(q)
	err = l.Post(op)
	if err != nil {
		return a, err
	}
	err = l.receive(ctx, int(q.Memory.Length), a.decode)
	return a, err
}

func (a *reply) decode(b []byte) error {
	err := json.Unmarshal(b, a)
	switch {
	case err != nil:
		return fmt.Errorf("%w: its reply is malformed: %w", errNotRdmacheck, err)
	case len(a.Host) > maxHostRows:
		return fmt.Errorf("%w: its reply has %d rows", errNotRdmacheck, len(a.Host))
	case a.Error != "":
		return &serverError{a.Error, a.Advice}
	}
	return nil
}

// close closes gracefully. Nil means that both ends delivered every message.
func (l *clientConn) close(ctx context.Context) error {
	_ = l.Close()
	err := l.awaitDone(ctx, l.Done())
	if err != nil {
		return fmt.Errorf("closing: %w", err)
	}
	return l.Err()
}

// drop aborts the connection if it is still open, and frees what has arrived.
func (l *clientConn) drop() {
	l.Abort()
	for len(l.inbox) > 0 {
		(<-l.inbox).Release()
	}
}
