package rdmagrpc

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn/rpc"
)

// clientStream is a grpc.ClientStream.
type clientStream struct {
	clientCall
	desc   *grpc.StreamDesc
	stream *rpc.ClientStream
	// public is what Context returns.
	public context.Context
	cancel context.CancelFunc
	// unwatch stops the client's end from cancelling the stream.
	unwatch func() bool
	// sentLast belongs to the goroutine that sends, and received to the one that receives.
	sentLast, received bool
	// sentHeader is set within heading.
	sentHeader rpc.Metadata
	// failure is why this end gave the stream up.
	failure         atomic.Pointer[error]
	ending, heading sync.Once
}

func (c *Client) newStream(ctx context.Context, desc *grpc.StreamDesc, _ *grpc.ClientConn, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
	s := &clientStream{clientCall: c.newCall(ctx, method), desc: desc}
	call, err := s.begin(options, desc)
	if err == nil && s.bulk != nil {
		err = status.Error(codes.Internal, "a Bulk is for unary calls")
	}
	if err != nil {
		s.finish(&rpc.Reply{}, err)
		return nil, err
	}
	ctx, s.cancel = context.WithCancel(s.ctx)
	s.stream, err = c.balancer.Open(ctx, call)
	if err != nil {
		s.cancel()
		err = callStatus(err, nil)
		s.finish(&rpc.Reply{}, err)
		return nil, err
	}
	s.public = peer.NewContext(ctx, peerOf(s.stream.Conn()))
	// A stream also ends when nobody reads it to its end.
	s.unwatch = context.AfterFunc(c.lifetime, s.cancel)
	context.AfterFunc(ctx, func() { _ = s.end(status.FromContextError(ctx.Err()).Err(), false) })
	return s, nil
}

func (s *clientStream) Context() context.Context { return s.public }

func (s *clientStream) Header() (metadata.MD, error) {
	header := s.checkedHeader()
	if header == nil {
		// As in gRPC, RecvMsg tells why there is none.
		return nil, nil
	}
	return s.header(header), nil
}

// checkedHeader waits for the header. A malformed one cancels the stream.
func (s *clientStream) checkedHeader() rpc.Metadata {
	s.heading.Do(func() {
		header := s.stream.Header()
		err := checkReceived(header)
		if err != nil {
			s.failure.CompareAndSwap(nil, &err)
			s.cancel()
		} else if header != nil {
			s.sentHeader = header
			s.gotHeader(header)
		}
	})
	return s.sentHeader
}

func (s *clientStream) Trailer() metadata.MD { return trailerOf(s.checkedTrailer()) }

func (s *clientStream) checkedTrailer() rpc.Metadata {
	trailer := s.stream.Trailer()
	if checkReceived(trailer) != nil {
		return nil
	}
	return trailer
}

func (s *clientStream) CloseSend() error {
	s.sentLast = true
	s.stream.CloseSend()
	return nil
}

func (s *clientStream) SendMsg(message any) error {
	if s.sentLast {
		return s.abort(status.Error(codes.Internal, "SendMsg called after CloseSend"))
	}
	b, size, err := s.encode(message)
	if err != nil {
		return s.abort(err)
	}
	defer b.free()
	err = s.stream.Send(b.bytes)
	if err == nil {
		s.stats.sent(s.ctx, true, message, size, s.stats.now())
	}
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return s.abort(callStatus(err, nil))
	case s.desc.ClientStreams:
		return err
	}
	// Generated code would return io.EOF in place of the stream, and the status be lost.
	return s.CloseSend()
}

func (s *clientStream) RecvMsg(message any) error {
	data, err := s.next()
	if err != nil {
		return err
	}
	s.received = true
	size, err := s.decode(data, message)
	if err != nil {
		return s.abort(err)
	}
	s.stats.received(s.ctx, true, message, size)
	if s.desc.ServerStreams {
		return nil
	}
	_, err = s.next()
	switch {
	case err == nil:
		return s.abort(errManyReplies)
	case errors.Is(err, io.EOF):
		return nil
	}
	return err
}

// next returns a message, or else ends the stream with io.EOF or its status.
func (s *clientStream) next() (data []byte, err error) {
	s.checkedHeader()
	if s.failure.Load() == nil {
		data, err = s.stream.Recv()
		if err == nil {
			return data, nil
		}
	}
	failure, trailer := s.failure.Load(), s.stream.Trailer()
	malformed := checkReceived(trailer)
	switch {
	case failure != nil:
		return nil, s.end(*failure, false)
	case malformed != nil:
		return nil, s.end(malformed, false)
	case !errors.Is(err, io.EOF) || isCallError(err):
		return nil, s.end(callStatus(err, trailer), answered(err))
	case !s.desc.ServerStreams && !s.received:
		return nil, s.end(errNoReply, true)
	}
	_ = s.end(nil, true)
	return nil, io.EOF
}

// isCallError tells a connection that was cut short, whose cause may be io.EOF, from the
// end of a stream.
func isCallError(err error) bool {
	_, ok := errors.AsType[*rpc.CallError](err)
	return ok
}

// abort cancels the stream for a reason that RecvMsg then reports too.
func (s *clientStream) abort(err error) error {
	s.failure.CompareAndSwap(nil, &err)
	return s.end(err, false)
}

// end returns err. It does the rest only the first time.
func (s *clientStream) end(err error, answered bool) error {
	s.ending.Do(func() {
		s.unwatch()
		// After this, Header does not wait for the server.
		s.cancel()
		s.answered = answered
		s.finish(&rpc.Reply{Conn: s.stream.Conn(), Header: s.checkedHeader(), Trailer: s.checkedTrailer()}, err)
	})
	return err
}
