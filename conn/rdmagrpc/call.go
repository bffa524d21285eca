package rdmagrpc

import (
	"cmp"
	"context"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/callmetrics"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
)

// clientCall is what unary and streaming calls have in common.
type clientCall struct {
	client *Client
	// method is the full name, which starts with a slash.
	method  string
	options []grpc.CallOption
	timing  callmetrics.Timing
	format
	subtype, authority string
	credentials        credentials.PerRPCCredentials
	waitForReady       bool
	// answered means that the status came from a handler.
	answered bool
}

func (c *Client) newCall(method string) *clientCall {
	return &clientCall{client: c, method: method, timing: c.metrics.Start(), format: format{maxSend: defaultMaxSend, maxRecv: defaultMaxRecv}}
}

func (c *Client) invoke(ctx context.Context, method string, request, reply any, _ *grpc.ClientConn, options ...grpc.CallOption) error {
	k := c.newCall(method)
	answer, err := k.unary(ctx, request, reply, options)
	k.finish(answer, err)
	return err
}

func (k *clientCall) unary(ctx context.Context, request, reply any, options []grpc.CallOption) (rpc.Reply, error) {
	call, err := k.prepare(ctx, options)
	if err != nil {
		return rpc.Reply{}, err
	}
	b, err := k.encode(request)
	if err != nil {
		return rpc.Reply{}, err
	}
	defer b.free()
	// The reply may take the request's place, since a call that has one is not repeated.
	call.Body, call.ReplyInto = b.bytes, b.bytes[:0]
	answer, err := k.client.balancer.Do(ctx, call)
	if k.answered = answered(err); err != nil {
		return answer, callStatus(err, answer.Trailer)
	}
	b.bytes = answer.Body
	if err = k.decode(answer.Body, reply); err != nil && answer.Header == nil {
		// A message implies a header.
		answer.Header = rpc.Metadata{}
	}
	return answer, err
}

// prepare describes the call to package rpc.
func (k *clientCall) prepare(ctx context.Context, options []grpc.CallOption) (call rpc.Call, err error) {
	if err := k.apply(options); err != nil {
		return call, err
	}
	md, err := outgoing(ctx)
	if err != nil {
		return call, err
	}
	name, ok := strings.CutPrefix(k.method, "/")
	if !ok || name == "" {
		return call, status.Errorf(codes.Unimplemented, "malformed method name: %q", k.method)
	}
	call.Method, call.WaitForReady = name, k.waitForReady
	if k.authority == "" && k.credentials == nil && len(k.client.cfg.Credentials) == 0 {
		call.Metadata = k.metadata(nil, md)
		return call, nil
	}
	call.Prepare = func(c *conn.Conn) (rpc.Metadata, error) {
		tokens, err := k.authorize(ctx, authInfo(c.Info().TLS))
		if err != nil {
			return nil, refusedError{err}
		}
		return k.metadata(tokens, md), nil
	}
	return call, nil
}

// metadata adds the application's metadata, and then this package's, to that of the credentials.
func (k *clientCall) metadata(sent rpc.Metadata, md metadata.MD) rpc.Metadata {
	sent = merge(sent, md)
	if k.subtype != "" {
		sent = with(sent, keyContentType, k.contentType())
	}
	if k.compressor != nil {
		sent = with(sent, keyEncoding, k.compressor.Name())
	}
	return with(sent, keyAuthority, cmp.Or(k.authority, k.client.authority))
}

func (k *clientCall) contentType() string {
	if k.subtype == "" {
		return contentType
	}
	return contentType + "+" + k.subtype
}

// header returns a copy, with the key that gRPC's headers always have.
func (k *clientCall) header(sent rpc.Metadata) metadata.MD {
	md := metadata.MD(sent).Copy()
	md[keyContentType] = []string{k.contentType()}
	return md
}

func trailerOf(sent rpc.Metadata) metadata.MD {
	md := metadata.MD(sent).Copy()
	delete(md, keyMessage)
	return md
}

// finish reports the end of the call to its options and the metrics.
func (k *clientCall) finish(answer rpc.Reply, err error) {
	for _, option := range k.options {
		switch o := option.(type) {
		case grpc.HeaderCallOption:
			if *o.HeaderAddr = nil; answer.Header != nil || err == nil {
				*o.HeaderAddr = k.header(answer.Header)
			}
		case grpc.TrailerCallOption:
			*o.TrailerAddr = trailerOf(answer.Trailer)
		case grpc.PeerCallOption:
			if answer.Conn != nil {
				*o.PeerAddr = *peerOf(answer.Conn)
			}
		}
	}
	for _, option := range k.options {
		if o, ok := option.(grpc.OnFinishCallOption); ok {
			o.OnFinish(err)
		}
	}
	if k.timing.Active() {
		code, name := status.Code(err), callmetrics.Other
		if code != codes.Unimplemented {
			name = k.timing.Name(strings.TrimPrefix(k.method, "/"), k.answered)
		}
		k.timing.End(callmetrics.Outcome{Method: name, Status: codeName(code), Failed: code != codes.OK})
	}
}
