package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// ClientStream is a call that carries any number of messages each way. One goroutine
// may send while another receives. Its methods wait, and so must not be called in a
// callback.
//
// It lasts until the handler answers, or until the context of Open ends, which is the
// way to cancel it.
type ClientStream struct {
	ctx  context.Context
	call *call
	pipe pipe
}

// Open starts a stream, and waits until its call has been sent. The call's Body is the
// handler's Request.Body, and not one of the messages. Every error is a *CallError of a
// call that did not run, unless ctx has ended.
func (c *Client) Open(ctx context.Context, call Call) (*ClientStream, error) {
	if call.Buffer.Len() != 0 {
		return nil, &CallError{Method: call.Method, Err: invalid("a stream takes no Buffer")}
	}
	if call.Prepare != nil {
		return prepared(ctx, c, call, func(call *Call, l *link) (*ClientStream, error) { return c.open(ctx, call, l) })
	}
	return c.open(ctx, &call, nil)
}

func (c *Client) open(ctx context.Context, call *Call, on *link) (*ClientStream, error) {
	s := &ClientStream{ctx: ctx, call: c.newCall(call, func(Reply, error) {})}
	s.call.pinned = on
	s.pipe.init(c.host, &c.mu, s.call.id)
	s.call.stream = s
	if err := s.call.begin(ctx, call); err != nil {
		return nil, err
	}
	p := &s.pipe
	c.mu.Lock()
	defer c.mu.Unlock()
	for p.out == nil {
		if p.recvErr != nil {
			return nil, p.recvErr
		}
		s.waitLocked(&p.writable)
	}
	return s, nil
}

// waitLocked need not watch the context, whose end fails the call.
func (s *ClientStream) waitLocked(e *event) { _ = s.pipe.waitLocked(context.Background(), e, nil) }

// checkContext makes a cancellation take effect before the next step.
func (s *ClientStream) checkContext() {
	if err := s.ctx.Err(); err != nil {
		s.call.cancel(err)
	}
}

// Send sends a copy of a message, and waits while the handler is too far behind. It
// returns io.EOF once the stream has ended, and Recv then tells how. A message that is
// too large is refused with conn.ErrMessageSize, and the stream goes on.
func (s *ClientStream) Send(message []byte) error {
	s.checkContext()
	err := s.pipe.send(context.Background(), message)
	if err == nil || errors.Is(err, conn.ErrMessageSize) || errors.Is(err, errSendClosed) {
		return err
	}
	return io.EOF
}

var errSendClosed = invalid("Send was called after CloseSend")

// CloseSend tells the handler that no more messages follow. It does not wait.
func (s *ClientStream) CloseSend() {
	s.checkContext()
	p := &s.pipe
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.sendErr == nil {
		p.sendErr = errSendClosed
		// If this fails the connection is ending, which Recv reports.
		_ = p.out.send(wire.AppendEnd(nil, p.id))
		p.wakeLocked(&p.writable)
	}
}

// Recv waits for the next message, which is valid until Recv is called again. After the
// last it returns io.EOF if the handler replied, and otherwise a *CallError.
func (s *ClientStream) Recv() ([]byte, error) {
	s.checkContext()
	return s.pipe.recv(context.Background())
}

// Header waits for the handler's header or its first message. It returns nil if the
// stream ends without either.
func (s *ClientStream) Header() Metadata {
	p, k := &s.pipe, s.call
	p.mu.Lock()
	defer p.mu.Unlock()
	for k.header == nil && !p.received && p.recvErr == nil {
		s.waitLocked(&p.readable)
	}
	if k.header == nil && p.received {
		k.header = Metadata{}
	}
	return k.header
}

// Trailer returns the handler's trailer, once Recv has returned an error.
func (s *ClientStream) Trailer() Metadata {
	s.pipe.mu.Lock()
	defer s.pipe.mu.Unlock()
	return s.call.trailer
}

// Conn returns the connection that carries the stream. Its messages belong to this package.
func (s *ClientStream) Conn() *conn.Conn { return s.pipe.out.conn }

func (s *ClientStream) sentLocked(l *link) {
	s.pipe.out, s.pipe.maxSend = &l.out, min(l.maxRequest, l.maxMessage-wire.HeaderSize)
	s.pipe.wakeLocked(&s.pipe.writable)
}

// endLocked takes the body of a reply as the last message.
func (s *ClientStream) endLocked(body []byte, cause error) {
	if len(body) > 0 {
		s.pipe.storeLocked(body)
	}
	if cause == nil {
		s.pipe.endLocked(io.EOF, io.EOF)
	} else {
		s.pipe.endLocked(s.call.failure(cause), io.EOF)
	}
}

// continued takes a frame that comes before its call's answer, and returns an error if
// the server broke the protocol.
func (l *link) continued(h wire.Header, rest []byte) error {
	l.client.mu.Lock()
	defer l.client.mu.Unlock()
	switch k := l.calls[h.ID]; {
	case k == nil || k.finished:
		// The caller has given up.
		return nil
	case h.Kind == wire.KindHeader || h.Kind == wire.KindTrailer:
		return k.metadataLocked(h.Kind, rest)
	case k.stream == nil:
		return fmt.Errorf("a frame of kind %d came for a call that is not a stream", h.Kind)
	case h.Kind == wire.KindData:
		return k.stream.pipe.arrivedLocked(rest)
	default:
		return k.stream.pipe.creditedLocked(rest)
	}
}
