package rpc

import (
	"context"
	"io"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// ClientStream is a call that carries any number of messages each way. One goroutine
// may send while another receives. Its methods wait, and so must not be called in a
// callback.
//
// It lasts until the handler answers, or until the context of Open ends, which is the
// way to cancel it.
type ClientStream struct {
	call *call
	pipe pipe
}

// Open starts a stream, and waits until its call has been sent. The call's Body is the
// handler's Request.Body, and not one of the messages. Every error is a *CallError of a
// call that did not run, unless ctx has ended.
func (c *Client) Open(ctx context.Context, call Call) (*ClientStream, error) {
	if call.Buffer.Len() != 0 || call.Source.Len() != 0 {
		return nil, &CallError{Method: call.Method, Err: invalid("a stream takes no Buffer or Source")}
	}
	call.ReplyInto = nil
	if call.Prepare != nil {
		return prepared(ctx, c, call, func(call *Call, cc *clientConn) (*ClientStream, error) { return c.open(ctx, call, cc) })
	}
	return c.open(ctx, &call, nil)
}

func (c *Client) open(ctx context.Context, call *Call, on *clientConn) (*ClientStream, error) {
	k := c.newCall(ctx, call, func(Reply, error) {})
	s := &ClientStream{call: k}
	k.stream, k.pinned = s, on
	p := &s.pipe
	p.init(c.host, &c.mu, &k.flow)
	err := k.begin(call)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for p.transport == nil {
		if p.recvErr != nil {
			return nil, p.recvErr
		}
		p.writable.wait()
	}
	return s, nil
}

func (s *ClientStream) openedLocked(cc *clientConn) {
	s.pipe.transport, s.pipe.maxSend = &cc.transport, cc.maxRequest
	s.pipe.wakeLocked(&s.pipe.writable)
}

// checkContext makes a cancellation take effect before the next step.
func (s *ClientStream) checkContext() {
	if s.call.ctx.Err() != nil {
		s.call.cancel()
	}
}

// Send sends a message, and waits until it has left, which the handler delays while it is
// too far behind. It returns io.EOF once the stream has ended, and Recv then tells how. A
// message that is too large is refused with conn.ErrMessageSize, and the stream goes on.
func (s *ClientStream) Send(message []byte) error {
	s.checkContext()
	return s.pipe.send(message)
}

var errSendClosed = invalid("Send was called after CloseSend")

// CloseSend tells the handler that no more messages follow. It does not wait.
func (s *ClientStream) CloseSend() {
	s.checkContext()
	p := &s.pipe
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.sendErr == nil && !p.sendClosed {
		p.sendClosed = true
		p.transport.mux.Send(p.flow, &mux.Message{Kind: wire.KindEnd})
	}
}

// Recv waits for the next message, which is valid until Recv is called again. After the
// last it returns io.EOF if the handler replied, and otherwise a *CallError.
func (s *ClientStream) Recv() ([]byte, error) {
	s.checkContext()
	return s.pipe.recv()
}

// Header waits for the handler's header or its first message. It returns nil if the
// stream ends without either.
func (s *ClientStream) Header() Metadata {
	p, reply := &s.pipe, &s.call.reply
	p.mu.Lock()
	defer p.mu.Unlock()
	for reply.Header == nil && !p.received && p.recvErr == nil {
		p.readable.wait()
	}
	if reply.Header == nil && p.received {
		reply.Header = Metadata{}
	}
	return reply.Header
}

// Trailer returns the handler's trailer, once Recv has returned an error.
func (s *ClientStream) Trailer() Metadata {
	s.pipe.mu.Lock()
	defer s.pipe.mu.Unlock()
	return s.call.reply.Trailer
}

// Conn returns the connection that carries the stream. Its messages belong to this package.
func (s *ClientStream) Conn() *conn.Conn { return s.pipe.transport.conn }

func (s *ClientStream) endLocked() {
	cause := s.call.answer.err
	if cause == nil {
		s.pipe.endLocked(io.EOF, io.EOF)
	} else {
		s.pipe.endLocked(s.call.failure(cause), io.EOF)
	}
}
