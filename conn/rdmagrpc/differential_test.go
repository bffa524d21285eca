//go:build linux

package rdmagrpc_test

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

var scripts = flag.Int("scripts", 400, "how many seeded scripts TestSameAsStockGRPC runs")

type jsonCodec struct{}

func (jsonCodec) Name() string                       { return "json" }
func (jsonCodec) Marshal(v any) ([]byte, error)      { return json.Marshal(v) }
func (jsonCodec) Unmarshal(data []byte, v any) error { return json.Unmarshal(data, v) }

func init() { encoding.RegisterCodec(jsonCodec{}) }

func TestSameAsStockGRPC(t *testing.T) {
	t.Run("plain", func(t *testing.T) { compareWithStock(t, nil, nil, nil, 0) })
	t.Run("TLS, credentials and stats", func(t *testing.T) {
		client, server := testbed.MutualTLS(t, "fleet.test", "alias.test")
		client.ServerName = "fleet.test:8443"
		tokens := []credentials.PerRPCCredentials{constant{"Token": "overridden", "first": "1"}, token{key: "token", secure: true}}
		compareWithStock(t, client, server, tokens, 1<<20)
	})
}

func compareWithStock(t *testing.T, clientTLS, serverTLS *tls.Config, tokens []credentials.PerRPCCredentials, firstSeed int) {
	var runs sync.Map
	desc := scriptService(&runs)
	var watching []stats.Handler
	if clientTLS != nil {
		watching = append(watching, scriptStats{&runs})
	}
	transport := func(config *tls.Config) credentials.TransportCredentials {
		if config == nil {
			return insecure.NewCredentials()
		}
		return credentials.NewTLS(config)
	}

	r := newReactor(t, reactor.Config{})
	cfg := rdmagrpc.ServerConfig{MaxRecvMsgSize: scriptMaxRecv, MaxSendMsgSize: scriptMaxSend, StatsHandlers: watching, Conn: conn.Config{TLS: serverTLS}}
	port := serve(t, r, anyPort, cfg, func(s grpc.ServiceRegistrar) { s.RegisterService(desc, nil) }).Addr().Port()
	var hosts atomic.Pointer[[]byte]
	hosts.Store(&[]byte{1})
	name := fmt.Sprint("fleet.test.:", port)
	ours := connect(t, r, name, rdmagrpc.ClientConfig{Credentials: tokens, StatsHandlers: watching, Conn: conn.Config{TLS: clientTLS, Resolver: resolverOf(&hosts)}})

	ln, err := net.Listen("tcp", anyPort)
	must(t, err)
	serverOptions := []grpc.ServerOption{grpc.MaxRecvMsgSize(scriptMaxRecv), grpc.MaxSendMsgSize(scriptMaxSend), grpc.Creds(transport(serverTLS))}
	for _, each := range watching {
		serverOptions = append(serverOptions, grpc.StatsHandler(each))
	}
	server := grpc.NewServer(serverOptions...)
	server.RegisterService(desc, nil)
	go func() { _ = server.Serve(ln) }()
	defer server.Stop()
	// Both clients are given one name, which for this one stands for its own server.
	options := []grpc.DialOption{
		grpc.WithTransportCredentials(transport(clientTLS)),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return net.Dial("tcp", ln.Addr().String()) }),
	}
	for _, each := range watching {
		options = append(options, grpc.WithStatsHandler(each))
	}
	for _, each := range tokens {
		options = append(options, grpc.WithPerRPCCredentials(each))
	}
	stock, err := grpc.NewClient("passthrough:///"+name, options...)
	must(t, err)
	defer stock.Close()

	failures := 0
	for seed := firstSeed; seed < firstSeed+*scripts; seed++ {
		s := newScript(seed)
		var transcripts [2]string
		for i, channel := range []grpc.ClientConnInterface{stock, ours} {
			one, id := &run{script: s, waiting: make(chan struct{}), handled: make(chan []string, 1)}, strconv.Itoa(2*seed+i)
			runs.Store(id, one)
			transcripts[i] = one.call(t, channel, id)
			runs.Delete(id)
		}
		if transcripts[0] != transcripts[1] {
			t.Errorf("seed %d, %s as %+v:\n-- stock\n%.3000s\n-- ours\n%.3000s", seed, s.method, s.caller, transcripts[0], transcripts[1])
			failures++
			if failures == 5 {
				return
			}
		}
	}
}

// run is a script being played on one implementation.
type run struct {
	*script
	// waiting is closed when the handler has done its steps.
	waiting chan struct{}
	// started is used by a handler that will report to handled, or else by the client.
	started                    sync.Once
	handled                    chan []string
	clientEvents, serverEvents eventLog
}

func describeBody(m *wrapperspb.BytesValue) string {
	return fmt.Sprintf("%d bytes, %08x", len(m.GetValue()), crc32.ChecksumIEEE(m.GetValue()))
}

// describeError leaves out the words of the implementation's own errors.
func describeError(err error) string {
	st, ok := status.FromError(err)
	switch {
	case !ok:
		return err.Error()
	case strings.Contains(st.Message(), "script"), st.Code() == codes.Unimplemented:
		return fmt.Sprintf("%v %.60q %08x %v", st.Code(), st.Message(), crc32.ChecksumIEEE([]byte(st.Message())), st.Details())
	}
	return st.Code().String()
}

// describeMetadata leaves out what HTTP/2 adds.
func describeMetadata(md metadata.MD, without ...string) string {
	md = md.Copy()
	for _, key := range without {
		delete(md, key)
	}
	return fmt.Sprintf("%q", md)
}

func (r *run) call(t *testing.T, channel grpc.ClientConnInterface, id string) string {
	ctx, cancel := context.WithTimeout(metadata.NewOutgoingContext(context.Background(), metadata.Join(r.metadata, metadata.Pairs("run", id))), patience)
	defer cancel()
	var (
		lines           []string
		header, trailer metadata.MD
		err             error
	)
	if r.caller == nil {
		var reply wrapperspb.BytesValue
		options := append(slices.Clone(r.options), grpc.Header(&header), grpc.Trailer(&trailer))
		err = channel.Invoke(ctx, r.method, wrapperspb.Bytes(r.requests[0]), &reply, options...)
		if err == nil {
			lines = append(lines, describeBody(&reply))
		}
	} else {
		var stream grpc.ClientStream
		stream, err = channel.NewStream(ctx, r.caller, r.method, r.options...)
		if err == nil {
			lines, err = r.exchange(t, stream, cancel)
			header, _ = stream.Header()
			trailer = stream.Trailer()
		}
	}
	lines = append(lines, "status "+describeError(err))
	if r.racy {
		return strings.Join(lines, "\n")
	}
	lines = append(lines, fmt.Sprint("header ", header != nil, " ", describeMetadata(header, "grpc-accept-encoding")),
		"trailer "+describeMetadata(trailer, "content-type"))
	r.started.Do(func() { r.handled <- nil })
	lines = append(lines, receive(t, r.handled)...)
	if r.sameStats {
		until(t, "the stats handlers have seen the end", func() bool { return r.clientEvents.settled() && r.serverEvents.settled() })
		lines = append(lines, r.clientEvents.String(), r.serverEvents.String())
	}
	return strings.Join(lines, "\n")
}

func (r *run) exchange(t *testing.T, stream grpc.ClientStream, cancel context.CancelFunc) (lines []string, err error) {
	var sending sync.WaitGroup
	defer sending.Wait()
	sending.Go(func() {
		// How many are taken before the handler ends is open.
		for _, body := range r.requests {
			_ = stream.SendMsg(wrapperspb.Bytes(body))
		}
		_ = stream.CloseSend()
	})
	replies := 0
	for _, s := range r.steps {
		if s.op == "send" {
			replies++
		}
	}
	for {
		if r.cancel && len(lines) == replies {
			receive(t, r.waiting)
			_, _ = stream.Header()
			cancel()
		}
		var reply wrapperspb.BytesValue
		err := stream.RecvMsg(&reply)
		if err != nil {
			return lines, err
		}
		lines = append(lines, describeBody(&reply))
		if !r.caller.ServerStreams {
			return lines, nil
		}
	}
}

// unaryStream lets a unary handler play the same steps, through the functions that it has.
type unaryStream struct {
	grpc.ServerStream
	ctx   context.Context
	reply any
}

func (s *unaryStream) Context() context.Context        { return s.ctx }
func (s *unaryStream) SetHeader(md metadata.MD) error  { return grpc.SetHeader(s.ctx, md) }
func (s *unaryStream) SendHeader(md metadata.MD) error { return grpc.SendHeader(s.ctx, md) }
func (s *unaryStream) SetTrailer(md metadata.MD)       { _ = grpc.SetTrailer(s.ctx, md) }
func (s *unaryStream) SendMsg(reply any) error {
	s.reply = reply
	return nil
}

func scriptService(runs *sync.Map) *grpc.ServiceDesc {
	handle := func(stream grpc.ServerStream, lines ...string) error {
		value, ok := runs.Load(metadata.ValueFromIncomingContext(stream.Context(), "run")[0])
		if !ok {
			return errors.New("the client has moved on")
		}
		r := value.(*run)
		r.started.Do(func() {})
		lines, err := r.handle(stream, lines)
		r.handled <- lines
		return err
	}
	desc := &grpc.ServiceDesc{ServiceName: "test.Script", Streams: slices.Clone(shapes[1:]), Methods: []grpc.MethodDesc{{
		MethodName: "Unary",
		Handler: func(_ any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			var request wrapperspb.BytesValue
			err := decode(&request)
			if err != nil {
				return nil, err
			}
			stream := &unaryStream{ctx: ctx}
			err = handle(stream, describeBody(&request))
			return stream.reply, err
		},
	}}}
	for i := range desc.Streams {
		desc.Streams[i].Handler = func(_ any, stream grpc.ServerStream) error { return handle(stream) }
	}
	return desc
}

func (r *run) handle(stream grpc.ServerStream, lines []string) ([]string, error) {
	ctx := stream.Context()
	md, _ := metadata.FromIncomingContext(ctx)
	method, _ := grpc.Method(ctx)
	_, hasDeadline := ctx.Deadline()
	lines = append(lines, fmt.Sprint("handler of ", method, " ", hasDeadline, metadata.ValueFromIncomingContext(ctx, "a"), " ",
		describeMetadata(md, "run", "user-agent", "grpc-accept-encoding")))
	for _, s := range r.steps {
		var (
			err     error
			request wrapperspb.BytesValue
		)
		switch s.op {
		case "set header":
			err = stream.SetHeader(s.metadata)
		case "send header":
			err = stream.SendHeader(s.metadata)
		case "set trailer":
			stream.SetTrailer(s.metadata)
		case "send":
			err = stream.SendMsg(wrapperspb.Bytes(s.body))
		case "receive":
			err = stream.RecvMsg(&request)
			if err != nil {
				request.Reset()
			}
		}
		lines = append(lines, fmt.Sprintf("%s: %s, %s", s.op, describeBody(&request), describeError(err)))
		if err != nil && !errors.Is(err, io.EOF) && (s.op == "send" || s.op == "receive") {
			return lines, err
		}
	}
	if r.cancel {
		_ = stream.SendHeader(nil)
		close(r.waiting)
		<-ctx.Done()
		return append(lines, ctx.Err().Error()), nil
	}
	return lines, r.result
}
