package rdmagrpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/callmetrics"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
)

// serverCall is a call as its handler sees it. Either kind of call may reach either kind
// of method, since a proxy treats every method as a stream.
type serverCall struct {
	ctx     context.Context
	values  callContext
	request rpc.Request
	// stream is nil if the client made a unary call.
	stream *rpc.ServerStream
	method *method
	format
	observation
	// stats is nil until its handlers have been told of the call, and began zero until
	// they have been told that it runs.
	stats statsHandlers
	began time.Time
	// received belongs to the goroutine that receives.
	received bool

	mu sync.Mutex
	// header and trailer are yet to be sent, and so is reply, the one message that a
	// unary call takes.
	header, trailer rpc.Metadata
	reply           *buffer
	headerSent      bool
	finished        bool
	// result is the status error of a call that has finished.
	result error
}

var (
	errNoRequest   = status.Error(codes.Internal, "cardinality violation: the method takes one request, and none came")
	errManyRequest = status.Error(codes.Internal, "cardinality violation: the method takes one request, and more came")
	errNoReply     = status.Error(codes.Internal, "cardinality violation: the call takes one reply, and there was none")
	errManyReplies = status.Error(codes.Internal, "cardinality violation: the call takes one reply, and there were more")
	errHeaderSent  = status.Error(codes.Internal, "the header has been sent already")
	errPanicked    = status.Error(codes.Internal, "the handler panicked")
	errFinished    = status.Error(codes.Canceled, "the call has ended")
)

func (s *Server) serve(request rpc.Request, m *method) {
	c := &serverCall{request: request, stream: request.Stream(), method: m, result: errPanicked}
	defer c.close()
	err := c.prepare(s)
	switch {
	case err != nil:
	case m.unary == nil:
		err = m.stream(m.service, c)
	default:
		var reply any
		reply, err = m.unary(m.service, c.ctx, c.receive, s.unary)
		if err == nil {
			err = c.send(reply)
		}
	}
	c.finish(err)
}

// prepare makes the context and the format from the call's metadata, and starts its telemetry.
func (c *serverCall) prepare(s *Server) error {
	ctx, md := c.request.Context(), c.request.Metadata()
	shared, compressor := connectionOf(ctx, &c.request), first(md, keyEncoding)
	c.format = format{codec: s.codec, maxSend: s.cfg.MaxSendMsgSize, maxRecv: s.cfg.MaxRecvMsgSize}
	err := shared.err
	if md != nil && err == nil {
		ctx, err = c.takeMetadata(ctx, s, md, shared)
	}
	ctx, c.observation = s.telemetry.start(ctx, c.method.label, callmetrics.ServerSpan)
	if c.span != nil {
		callmetrics.Describe(c.span, system, c.method.label, "client", shared.peer.Addr.String())
	}
	if err == nil && len(s.cfg.StatsHandlers) > 0 && strings.Contains(c.method.FullMethod[1:], "/") {
		ctx = c.beginStats(ctx, s.cfg.StatsHandlers, shared.peer, compressor)
	}
	c.values = callContext{ctx, c}
	c.ctx = &c.values
	err = cmp.Or(err, c.method.refusal)
	if err != nil || compressor == "" {
		return err
	}
	c.compressor = encoding.GetCompressor(compressor)
	if c.compressor == nil {
		return status.Errorf(codes.Unimplemented, "the server has no compressor %q", compressor)
	}
	return nil
}

func (c *serverCall) takeMetadata(ctx context.Context, s *Server, md rpc.Metadata, shared *connection) (context.Context, error) {
	err := cleanRequest(md)
	if err != nil {
		return ctx, err
	}
	subtype, named := strings.CutPrefix(first(md, keyContentType), contentType+"+")
	if named && s.cfg.Codec == nil {
		// As in gRPC, an unknown name means protobuf.
		registered := registeredCodec(subtype)
		if registered != nil {
			c.codec = registered
		}
	}
	for key, values := range shared.md {
		if md[key] == nil {
			md[key] = values
		}
	}
	if s.telemetry.tracer != nil {
		ctx = w3c.Extract(ctx, &carrier{md})
	}
	return metadata.NewIncomingContext(ctx, metadata.MD(md)), nil
}

func (c *serverCall) beginStats(ctx context.Context, all statsHandlers, p *peer.Peer, compressor string) context.Context {
	m := c.method
	md, _ := metadata.FromIncomingContext(ctx)
	c.stats, ctx = all, all.tag(ctx, &stats.RPCTagInfo{FullMethodName: m.FullMethod})
	all.handle(ctx, &stats.InHeader{FullMethod: m.FullMethod, RemoteAddr: p.Addr, LocalAddr: p.LocalAddr, Compression: compressor, Header: md})
	if m.refusal == nil {
		c.began = time.Now()
		all.handle(ctx, &stats.Begin{BeginTime: c.began, IsClientStream: m.IsClientStream, IsServerStream: m.IsServerStream})
	}
	return ctx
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
		size, err := c.receiveBody(message)
		if err == nil {
			c.stats.received(c.ctx, false, message, size)
		}
		return err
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
	size, err := c.decode(data, message)
	if err != nil {
		return err
	}
	c.stats.received(c.ctx, false, message, size)
	if c.method.IsClientStream || c.method.unary != nil {
		return nil
	}
	_, err = c.stream.Recv()
	switch {
	case err == nil:
		return errManyRequest
	case errors.Is(err, io.EOF):
		return nil
	}
	return streamStatus(err)
}

// receiveBody holds the lock because the body is valid only until the handler returns, and
// a goroutine of the handler's may outlive it.
func (c *serverCall) receiveBody(message any) (sizes, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.received:
		return sizes{}, io.EOF
	case c.finished:
		return sizes{}, errFinished
	}
	c.received = true
	return c.decode(c.request.Body(), message)
}

func (c *serverCall) send(message any) error {
	b, size, err := c.encode(message)
	if err == nil {
		err = c.beforeMessage(b)
	}
	if err == nil && c.stream != nil {
		err = streamStatus(c.stream.Send(b.bytes))
		b.free()
	}
	if err == nil {
		c.stats.sent(c.ctx, false, message, size, c.stats.now())
	}
	return err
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
	if c.headerSent {
		return nil
	}
	return c.sendHeaderLocked()
}

// sendHeaderLocked leaves a header that was never set for the first message to imply.
func (c *serverCall) sendHeaderLocked() error {
	c.headerSent = true
	if c.stats != nil {
		c.stats.handle(c.ctx, &stats.OutHeader{Header: metadata.MD(c.header).Copy(), Compression: c.compression()})
	}
	if c.header == nil {
		return nil
	}
	return streamStatus(c.request.SendHeader(c.header))
}

func (c *serverCall) SetHeader(md metadata.MD) error {
	err := validate(md)
	if err != nil {
		return err
	}
	return transportStream{c}.SetHeader(md)
}

func (c *serverCall) SendHeader(md metadata.MD) error {
	err := validate(md)
	if err != nil {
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
		err = cmp.Or(err, c.sendHeaderLocked())
	}
	if err == nil && c.stream == nil && c.reply == nil {
		err = errNoReply
	}
	var trailer metadata.MD
	if c.stats != nil {
		trailer = trailerOf(c.trailer)
	}
	if err == nil {
		err = c.succeedLocked()
	}
	c.result = nil
	if err != nil {
		c.failLocked(handlerStatus(err))
	}
	if c.stats != nil {
		c.stats.handle(c.ctx, &stats.OutTrailer{Trailer: trailer})
	}
}

func (c *serverCall) succeedLocked() error {
	trailer := c.trailer
	if trailer != nil {
		c.trailer = nil
		err := c.request.SendTrailer(trailer)
		if err != nil {
			return streamStatus(err)
		}
	}
	if c.reply == nil {
		return streamStatus(c.request.Reply(nil))
	}
	return streamStatus(c.request.ReplyWait(c.reply.bytes))
}

func (c *serverCall) failLocked(st *status.Status) {
	c.result = st.Err()
	if c.reply != nil && c.header == nil {
		// The reply is dropped, and would have implied a header.
		_ = c.request.SendHeader(nil)
	}
	failure, trailer := encodeStatus(st, c.trailer)
	if trailer != nil {
		err := c.request.SendTrailer(trailer)
		if errors.Is(err, conn.ErrMessageSize) {
			failure.Message = fmt.Sprintf("(the trailer and details were lost: %v) %s", err, failure.Message)
		}
	}
	err := c.request.Fail(failure)
	if err != nil && !errors.Is(err, rpc.ErrAnswered) {
		// The client has gone.
		c.result = streamStatus(err)
	}
}

// close runs however the handler has ended.
func (c *serverCall) close() {
	c.mu.Lock()
	result := c.result
	c.finished = true
	if c.reply != nil {
		c.reply.free()
		c.reply = nil
	}
	c.mu.Unlock()
	if !c.began.IsZero() {
		c.stats.handle(c.ctx, &stats.End{BeginTime: c.began, EndTime: time.Now(), Error: result})
	}
	c.record(c.method.label, result, serverFault)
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
	err := t.addHeaderLocked(md)
	if err != nil {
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
