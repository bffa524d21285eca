//go:build linux

package rdmagrpc_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"

	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// eventLog is what a stats handler has seen of one call at one end.
type eventLog struct {
	mu    sync.Mutex
	lines []string
	// open means that the call has begun and not ended.
	open bool
	// streaming means that this is a stream's client, whose sends race with the handler's end.
	streaming bool
}

// String keeps the order only within each kind of event, since grpc-go reports headers and
// trailers from another goroutine than messages.
func (l *eventLog) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	lines := slices.Clone(l.lines)
	slices.SortStableFunc(lines, func(a, b string) int { return strings.Compare(strings.Fields(a)[0], strings.Fields(b)[0]) })
	return strings.Join(lines, "\n")
}

func (l *eventLog) settled() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return !l.open
}

// scriptStats is a stats handler that gives each run its events.
type scriptStats struct{ runs *sync.Map }

type eventLogKey struct{}

func (scriptStats) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (scriptStats) HandleConn(context.Context, stats.ConnStats)                       {}

func (s scriptStats) TagRPC(ctx context.Context, info *stats.RPCTagInfo) context.Context {
	md, client := metadata.FromOutgoingContext(ctx)
	if !client {
		md, _ = metadata.FromIncomingContext(ctx)
	}
	log := new(eventLog)
	value, known := s.runs.Load(md["run"][0])
	if known && client {
		log = &value.(*run).clientEvents
	} else if known {
		log = &value.(*run).serverEvents
	}
	log.mu.Lock()
	defer log.mu.Unlock()
	log.lines = append(log.lines, fmt.Sprint("Tag ", info.FullMethodName, info.FailFast))
	return context.WithValue(ctx, eventLogKey{}, log)
}

func (scriptStats) HandleRPC(ctx context.Context, event stats.RPCStats) {
	log, tagged := ctx.Value(eventLogKey{}).(*eventLog)
	if !tagged {
		// grpc-go reports the trailer of a malformed method without tagging its call.
		return
	}
	log.mu.Lock()
	defer log.mu.Unlock()
	describe := func(md metadata.MD) string {
		// grpc-go also reports the reserved keys of a handler, which it does not send.
		return describeMetadata(md, "run", "user-agent", "grpc-accept-encoding", "content-type", "te", "grpc-timeout")
	}
	var details []any
	switch e := event.(type) {
	case *stats.Begin:
		log.streaming = e.Client && (e.IsClientStream || e.IsServerStream)
		log.open, details = true, []any{e.FailFast, e.IsClientStream, e.IsServerStream, e.BeginTime.IsZero()}
	case *stats.OutHeader:
		details = []any{e.FullMethod, e.Compression, e.RemoteAddr != nil, e.LocalAddr != nil, describe(e.Header)}
	case *stats.InHeader:
		details = []any{e.FullMethod, e.Compression, e.RemoteAddr != nil, e.LocalAddr != nil, describe(e.Header)}
	case *stats.OutPayload:
		// How many of a client's messages are taken before the handler ends is open.
		if log.streaming {
			return
		}
		details = []any{fmt.Sprintf("%T", e.Payload), e.Length, e.CompressedLength, e.WireLength, e.SentTime.IsZero()}
	case *stats.InPayload:
		details = []any{fmt.Sprintf("%T", e.Payload), e.Length, e.CompressedLength, e.WireLength, e.RecvTime.IsZero()}
	case *stats.OutTrailer:
		details = []any{describe(e.Trailer)}
	case *stats.InTrailer:
		details = []any{describe(e.Trailer)}
	case *stats.End:
		log.open, details = false, []any{e.EndTime.Before(e.BeginTime)}
		// grpc-go reports no error if a send is the first to meet the end of the stream.
		if !log.streaming {
			details = append(details, describeError(e.Error))
		}
	default:
		return
	}
	log.lines = append(log.lines, fmt.Sprintf("%T %v %v", event, event.IsClient(), details))
}

// connEvents is a stats handler that reports the events of connections, with their tags.
type connEvents chan string

type connTagKey struct{}

func (connEvents) HandleRPC(context.Context, stats.RPCStats) {}

func (connEvents) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context { return ctx }

func (connEvents) TagConn(ctx context.Context, info *stats.ConnTagInfo) context.Context {
	return context.WithValue(ctx, connTagKey{}, info.LocalAddr.String()+">"+info.RemoteAddr.String())
}

func (c connEvents) HandleConn(ctx context.Context, event stats.ConnStats) {
	c <- fmt.Sprintf("%T %v %v", event, event.IsClient(), ctx.Value(connTagKey{}))
}

func TestStatsHandlersSeeConnections(t *testing.T) {
	r, atServer, atClient := newReactor(t, reactor.Config{}), make(connEvents, 4), make(connEvents, 4)
	server := serve(t, r, anyPort, rdmagrpc.ServerConfig{StatsHandlers: []stats.Handler{atServer}},
		service{unary: func(ctx context.Context, _ *pb.SimpleRequest) (*pb.SimpleResponse, error) {
			return &pb.SimpleResponse{Username: fmt.Sprint(ctx.Value(connTagKey{}))}, nil
		}}.register)
	channel := connect(t, r, server.Addr().String(), rdmagrpc.ClientConfig{StatsHandlers: []stats.Handler{atClient}})
	reply, err := pb.NewTestServiceClient(channel).UnaryCall(patient(t), &pb.SimpleRequest{})
	must(t, err)
	must(t, channel.Close())
	near, far, _ := strings.Cut(reply.GetUsername(), ">")
	for _, event := range []string{"*stats.ConnBegin", "*stats.ConnEnd"} {
		got := [2]string{receive(t, atServer), receive(t, atClient)}
		if got != [2]string{event + " false " + near + ">" + far, event + " true " + far + ">" + near} || near != server.Addr().String() {
			t.Errorf("got %q, and the handler's tag is %s", got, reply.GetUsername())
		}
	}
}
