package rdmagrpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/callmetrics"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
)

// serverCall is a call as its handler sees it. Either kind of call may reach either kind
// of method, since a proxy treats every method as a stream.
type serverCall struct {
	ctx     context.Context
	request rpc.Request
	// stream is nil if the client made a unary call.
	stream *rpc.ServerStream
	method *method
	format
	// received belongs to the goroutine that receives.
	received bool

	mu sync.Mutex
	// header and trailer are yet to be sent, and so is reply, the one message that a
	// unary call takes.
	header, trailer rpc.Metadata
	reply           *buffer
	headerSent      bool
	finished        bool
	code            codes.Code
}

var (
	errNoRequest   = status.Error(codes.Internal, "cardinality violation: the method takes one request, and none came")
	errManyRequest = status.Error(codes.Internal, "cardinality violation: the method takes one request, and more came")
	errNoReply     = status.Error(codes.Internal, "cardinality violation: the call takes one reply, and there was none")
	errManyReplies = status.Error(codes.Internal, "cardinality violation: the call takes one reply, and there were more")
	errHeaderSent  = status.Error(codes.Internal, "the header has been sent already")
	errFinished    = status.Error(codes.Canceled, "the call has ended")
)

func (s *Server) serve(request rpc.Request, m *method) {
	// The code stays Internal if the handler panics.
	c := &serverCall{request: request, stream: request.Stream(), method: m, code: codes.Internal}
	defer c.close(s.metrics.Start())
	err := c.prepare(s)
	switch {
	case err != nil:
	case m.unary == nil:
		err = m.stream(m.service, c)
	default:
		var reply any
		if reply, err = m.unary(m.service, c.ctx, c.receive, s.unary); err == nil {
			err = c.send(reply)
		}
	}
	c.finish(err)
}

// prepare makes the context and the format from the call's metadata.
func (c *serverCall) prepare(s *Server) error {
	c.ctx = grpc.NewContextWithServerTransportStream(c.request.Context(), transportStream{c})
	c.format = format{codec: s.codec, maxSend: s.cfg.MaxSendMsgSize, maxRecv: s.cfg.MaxRecvMsgSize}
	md := c.request.Metadata()
	if md == nil {
		return nil
	}
	compressor := first(md, keyEncoding)
	err := cleanRequest(md)
	if err != nil {
		return err
	}
	if subtype, ok := strings.CutPrefix(first(md, keyContentType), contentType+"+"); ok && s.cfg.Codec == nil {
		// As in gRPC, an unknown name means protobuf.
		if named := registeredCodec(subtype); named != nil {
			c.codec = named
		}
	}
	if compressor != "" {
		c.compressor = encoding.GetCompressor(compressor)
		if c.compressor == nil {
			return status.Errorf(codes.Unimplemented, "the server has no compressor %q", compressor)
		}
	}
	for _, key := range [...]string{keyAuthority, keyContentType} {
		if md[key] == nil {
			md[key] = metadata.ValueFromIncomingContext(c.ctx, key)
		}
	}
	c.ctx = metadata.NewIncomingContext(c.ctx, metadata.MD(md))
	return nil
}

func (c *serverCall) Context() context.Context { return c.ctx }

func (c *serverCall) RecvMsg(message any) error { return c.failOn(c.receive(message)) }

func (c *serverCall) SendMsg(message any) error { return c.failOn(c.send(message)) }

// failOn ends the call with the error of a message, as gRPC does.
func (c *serverCall) failOn(err error) error {
	if err != nil && !errors.Is(err, io.EOF) {
		c.finish(err)
	}
	return err
}

func (c *serverCall) receive(message any) error {
	if c.stream == nil {
		return c.receiveBody(message)
	}
	data, err := c.stream.Recv()
	switch {
	case err == nil:
	case !errors.Is(err, io.EOF):
		return streamStatus(err)
	case c.received || c.method.IsClientStream:
		return io.EOF
	default:
		return errNoRequest
	}
	c.received = true
	if err := c.decode(data, message); err != nil || c.method.IsClientStream || c.method.unary != nil {
		return err
	}
	switch _, err = c.stream.Recv(); {
	case err == nil:
		return errManyRequest
	case errors.Is(err, io.EOF):
		return nil
	}
	return streamStatus(err)
}

// receiveBody holds the lock because the body is valid only until the handler returns, and
// a goroutine of the handler's may outlive it.
func (c *serverCall) receiveBody(message any) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.received:
		return io.EOF
	case c.finished:
		return errFinished
	}
	c.received = true
	return c.decode(c.request.Body(), message)
}

func (c *serverCall) send(message any) error {
	b, err := c.encode(message)
	if err != nil {
		return err
	}
	if err := c.beforeMessage(b); err != nil || c.stream == nil {
		return err
	}
	defer b.free()
	return streamStatus(c.stream.Send(b.bytes))
}

// beforeMessage sends the header, if there is one, and keeps a unary call's reply.
func (c *serverCall) beforeMessage(b *buffer) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.finished:
		return errFinished
	case c.reply != nil:
		return errManyReplies
	case c.stream == nil:
		c.reply = b
	}
	if !c.headerSent && c.header != nil {
		return c.sendHeaderLocked()
	}
	c.headerSent = true
	return nil
}

func (c *serverCall) sendHeaderLocked() error {
	c.headerSent = true
	return streamStatus(c.request.SendHeader(c.header))
}

func (c *serverCall) SetHeader(md metadata.MD) error {
	if err := validate(md); err != nil {
		return err
	}
	return transportStream{c}.SetHeader(md)
}

func (c *serverCall) SendHeader(md metadata.MD) error {
	if err := validate(md); err != nil {
		return err
	}
	return transportStream{c}.SendHeader(md)
}

func (c *serverCall) SetTrailer(md metadata.MD) { _ = transportStream{c}.SetTrailer(md) }

// finish answers the call, unless that has been done.
func (c *serverCall) finish(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.finished {
		return
	}
	c.finished = true
	if !c.headerSent && c.header != nil {
		if failure := c.sendHeaderLocked(); err == nil {
			err = failure
		}
	}
	if err == nil && c.stream == nil && c.reply == nil {
		err = errNoReply
	}
	if err == nil {
		err = c.succeedLocked()
	}
	if c.code = codes.OK; err != nil {
		c.failLocked(handlerStatus(err))
	}
}

func (c *serverCall) succeedLocked() error {
	if trailer := c.trailer; trailer != nil {
		c.trailer = nil
		if err := c.request.SendTrailer(trailer); err != nil {
			return streamStatus(err)
		}
	}
	if c.reply == nil {
		return streamStatus(c.request.Reply(nil))
	}
	return streamStatus(c.request.Reply(c.reply.bytes))
}

func (c *serverCall) failLocked(st *status.Status) {
	c.code = st.Code()
	if c.reply != nil && c.header == nil {
		// The reply is dropped, and would have implied a header.
		_ = c.request.SendHeader(nil)
	}
	failure, trailer := encodeStatus(st, c.trailer)
	if trailer != nil {
		if err := c.request.SendTrailer(trailer); errors.Is(err, conn.ErrMessageSize) {
			failure.Message = fmt.Sprintf("(the trailer and details were lost: %v) %s", err, failure.Message)
		}
	}
	if err := c.request.Fail(failure); err != nil && !errors.Is(err, rpc.ErrAnswered) {
		// The client has gone.
		c.code = status.Code(streamStatus(err))
	}
}

// close runs however the handler has ended.
func (c *serverCall) close(timing callmetrics.Timing) {
	c.mu.Lock()
	code := c.code
	if c.finished = true; c.reply != nil {
		c.reply.free()
		c.reply = nil
	}
	c.mu.Unlock()
	if timing.Active() {
		timing.End(callmetrics.Outcome{Method: c.method.label, Status: codeName(code), Failed: serverFault(code)})
	}
}

// transportStream is what grpc.SetHeader and its like find in a handler's context.
type transportStream struct{ *serverCall }

func (t transportStream) Method() string { return t.method.FullMethod }

func (t transportStream) SetHeader(md metadata.MD) error {
	if len(md) == 0 {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.addHeaderLocked(md)
}

func (t transportStream) SendHeader(md metadata.MD) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.addHeaderLocked(md); err != nil {
		return err
	}
	return t.sendHeaderLocked()
}

func (t transportStream) addHeaderLocked(md metadata.MD) error {
	if t.headerSent || t.finished {
		return errHeaderSent
	}
	if t.header == nil {
		// Even one whose keys are all reserved is sent.
		t.header = make(rpc.Metadata)
	}
	t.header = merge(t.header, md)
	return nil
}

func (t transportStream) SetTrailer(md metadata.MD) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.finished && len(md) > 0 {
		return errFinished
	}
	t.trailer = merge(t.trailer, md)
	return nil
}
