package rdmagrpc

import (
	"context"
	"crypto/tls"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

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
	md, _ := metadata.FromOutgoingContext(ctx)
	if err := validate(md); err != nil {
		return call, err
	}
	name, ok := strings.CutPrefix(k.method, "/")
	if !ok || name == "" {
		return call, status.Errorf(codes.Unimplemented, "malformed method name: %q", k.method)
	}
	call.Method, call.WaitForReady = name, k.waitForReady
	for _, each := range k.client.cfg.Credentials {
		if call.Metadata, err = k.authorize(ctx, call.Metadata, each, codes.Unauthenticated); err != nil {
			return call, err
		}
	}
	if k.credentials != nil {
		if call.Metadata, err = k.authorize(ctx, call.Metadata, k.credentials, codes.Internal); err != nil {
			return call, err
		}
	}
	call.Metadata = merge(call.Metadata, md)
	if k.subtype != "" {
		call.Metadata = with(call.Metadata, keyContentType, k.contentType())
	}
	if k.compressor != nil {
		call.Metadata = with(call.Metadata, keyEncoding, k.compressor.Name())
	}
	if k.authority != "" {
		call.Metadata = with(call.Metadata, keyAuthority, k.authority)
	}
	return call, nil
}

func (k *clientCall) contentType() string {
	if k.subtype == "" {
		return contentType
	}
	return contentType + "+" + k.subtype
}

// authorize adds the metadata of some credentials. An error of theirs that is no status
// gets the code that gRPC gives it, which depends on where they were set.
func (k *clientCall) authorize(ctx context.Context, into rpc.Metadata, source credentials.PerRPCCredentials, failure codes.Code) (rpc.Metadata, error) {
	// No server has been chosen yet, but a client with TLS never sends without it.
	var state *tls.ConnectionState
	if k.client.cfg.Conn.TLS != nil {
		state = new(tls.ConnectionState)
	} else if source.RequireTransportSecurity() {
		return nil, status.Error(codes.Unauthenticated, "the credentials need transport security; set Conn.TLS")
	}
	ctx = credentials.NewContextWithRequestInfo(ctx, credentials.RequestInfo{Method: k.method, AuthInfo: authInfo(state)})
	pairs, err := source.GetRequestMetadata(ctx, "https://"+k.client.authority+k.method[:strings.LastIndexByte(k.method, '/')])
	if err == nil {
		return merge(into, metadata.New(pairs)), nil
	}
	if st, ok := status.FromError(err); ok {
		switch st.Code() {
		case codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.FailedPrecondition, codes.Aborted, codes.OutOfRange, codes.DataLoss:
			// A caller would take these for the service's own.
			failure = codes.Internal
		default:
			return nil, err
		}
	}
	return nil, status.Errorf(failure, "the credentials failed: %v", err)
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
