package rdmagrpc

import (
	"cmp"
	"context"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/callmetrics"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
)

// clientCall is what unary and streaming calls have in common.
type clientCall struct {
	client *Client
	ctx    context.Context
	// method is the full name, which starts with a slash.
	method  string
	options []grpc.CallOption
	format
	subtype, authority string
	credentials        credentials.PerRPCCredentials
	waitForReady       bool
	bulk               *Bulk
	// md is the application's metadata, and carrier holds what is sent.
	md      metadata.MD
	carrier carrier

	observation
	// stats is nil until its handlers have been told that the call has begun.
	stats statsHandlers
	began time.Time
	// answered means that the status came from a handler.
	answered bool
}

func (c *Client) newCall(ctx context.Context, method string) clientCall {
	return clientCall{client: c, ctx: ctx, method: method, format: format{maxSend: defaultMaxSend, maxRecv: defaultMaxRecv}}
}

var unaryCalls = sync.Pool{New: func() any { return new(clientCall) }}

func (c *Client) invoke(ctx context.Context, method string, request, reply any, _ *grpc.ClientConn, options ...grpc.CallOption) error {
	k := unaryCalls.Get().(*clientCall)
	*k = c.newCall(ctx, method)
	var answer rpc.Reply
	err := k.unary(request, reply, options, &answer)
	k.finish(&answer, err)
	*k = clientCall{}
	unaryCalls.Put(k)
	return err
}

func (k *clientCall) unary(request, reply any, options []grpc.CallOption, answer *rpc.Reply) error {
	call, err := k.begin(options, &grpc.StreamDesc{})
	if err != nil {
		return err
	}
	b, size, err := k.encode(request)
	if err != nil {
		return err
	}
	defer b.free()
	if k.bulk != nil {
		err = k.bulk.offer(k.ctx, &call)
		if err != nil {
			return err
		}
	}
	// The reply may take the request's place, since it comes when that has all been sent.
	call.Body, call.ReplyInto = b.bytes, b.bytes[:0]
	sentAt := k.stats.now()
	*answer, err = k.client.balancer.Do(k.ctx, call)
	if k.bulk != nil {
		k.bulk.settle(answer, err)
	}
	if answer.Conn != nil {
		k.stats.sent(k.ctx, true, request, size, sentAt)
	}
	k.answered = answered(err)
	malformed := cmp.Or(checkReceived(answer.Header), checkReceived(answer.Trailer))
	if malformed != nil {
		answer.Header, answer.Trailer = nil, nil
		return malformed
	}
	if answer.Header != nil || err == nil {
		k.gotHeader(answer.Header)
	}
	if err != nil {
		return callStatus(err, answer.Trailer)
	}
	b.bytes = answer.Body
	size, err = k.decode(answer.Body, reply)
	if err == nil {
		k.stats.received(k.ctx, true, reply, size)
	} else if answer.Header == nil {
		// A message implies a header.
		answer.Header = rpc.Metadata{}
	}
	return err
}

// begin starts the call's telemetry, and describes it to package rpc.
func (k *clientCall) begin(options []grpc.CallOption, desc *grpc.StreamDesc) (call rpc.Call, err error) {
	c := k.client
	name, rooted := strings.CutPrefix(k.method, "/")
	k.ctx, k.observation = c.telemetry.start(k.ctx, name, callmetrics.ClientSpan)
	if k.span != nil {
		callmetrics.Describe(k.span, system, name, "server", c.target.addrs)
	}
	err = k.apply(options)
	if err == nil {
		k.md, err = outgoing(k.ctx)
	}
	if err != nil {
		return call, err
	}
	if len(c.cfg.StatsHandlers) > 0 {
		k.beginStats(desc)
	}
	if !rooted || name == "" {
		return call, status.Errorf(codes.Unimplemented, "malformed method name: %q", k.method)
	}
	call = rpc.Call{Method: name, WaitForReady: k.waitForReady, MaxReplySize: max(1, k.maxRecv)}
	if k.authority == "" && k.credentials == nil && len(c.cfg.Credentials) == 0 && k.stats == nil {
		call.Metadata = k.metadata(nil)
	} else {
		call.Prepare = k.prepareFor
	}
	return call, nil
}

func (k *clientCall) beginStats(desc *grpc.StreamDesc) {
	k.stats, k.began = k.client.cfg.StatsHandlers, time.Now()
	k.ctx = k.stats.tag(k.ctx, &stats.RPCTagInfo{FullMethodName: k.method, FailFast: !k.waitForReady})
	k.stats.handle(k.ctx, &stats.Begin{
		Client: true, BeginTime: k.began, FailFast: !k.waitForReady, IsClientStream: desc.ClientStreams, IsServerStream: desc.ServerStreams,
	})
	// A handler may have added to it, as otelgrpc does.
	k.md, _ = metadata.FromOutgoingContext(k.ctx)
}

// prepareFor is an rpc.Call.Prepare.
func (k *clientCall) prepareFor(c *conn.Conn) (rpc.Metadata, error) {
	p := peerOf(c)
	tokens, err := k.authorize(k.ctx, p.AuthInfo)
	if err != nil {
		return nil, refusedError{err}
	}
	if k.stats != nil {
		k.stats.handle(k.ctx, &stats.OutHeader{
			Client: true, FullMethod: k.method, RemoteAddr: p.Addr, LocalAddr: p.LocalAddr, Compression: k.compression(), Header: k.md.Copy(),
		})
	}
	return k.metadata(tokens), nil
}

// metadata adds the application's metadata, and then this package's, to that of the credentials.
func (k *clientCall) metadata(sent rpc.Metadata) rpc.Metadata {
	sent = merge(sent, k.md)
	if k.subtype != "" {
		sent = with(sent, keyContentType, k.contentType())
	}
	if k.compressor != nil {
		sent = with(sent, keyEncoding, k.compressor.Name())
	}
	if k.authority != "" {
		sent = with(sent, keyAuthority, k.authority)
	}
	if k.client.telemetry.tracer == nil {
		return sent
	}
	k.carrier.md = sent
	w3c.Inject(k.ctx, &k.carrier)
	return k.carrier.md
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

func (k *clientCall) gotHeader(sent rpc.Metadata) {
	if k.stats != nil {
		k.stats.handle(k.ctx, &stats.InHeader{Client: true, Header: k.header(sent), Compression: k.compression()})
	}
}

func trailerOf(sent rpc.Metadata) metadata.MD {
	md := metadata.MD(sent).Copy()
	delete(md, keyMessage)
	return md
}

// finish reports the end of the call to its options and its telemetry.
func (k *clientCall) finish(answer *rpc.Reply, err error) {
	for _, option := range k.options {
		switch o := option.(type) {
		case grpc.HeaderCallOption:
			*o.HeaderAddr = nil
			if answer.Header != nil || err == nil {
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
		o, ok := option.(grpc.OnFinishCallOption)
		if ok {
			o.OnFinish(err)
		}
	}
	if k.stats != nil {
		if k.answered {
			k.stats.handle(k.ctx, &stats.InTrailer{Client: true, Trailer: trailerOf(answer.Trailer)})
		}
		k.stats.handle(k.ctx, &stats.End{Client: true, BeginTime: k.began, EndTime: time.Now(), Trailer: trailerOf(answer.Trailer), Error: err})
	}
	name := callmetrics.Other
	if k.timing.Active() && status.Code(err) != codes.Unimplemented {
		name = k.timing.Name(strings.TrimPrefix(k.method, "/"), k.answered)
	}
	k.record(name, err, func(c codes.Code) bool { return c != codes.OK })
}
