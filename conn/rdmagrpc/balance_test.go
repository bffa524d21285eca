//go:build linux

package rdmagrpc_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/peer"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func TestRollingRestartFailsNoCall(t *testing.T) {
	var (
		servers [3]*rdmagrpc.Server
		served  [3]*atomic.Int64
		handled atomic.Int64
		addrs   []string
	)
	start := func(i int, addr string) {
		count := new(atomic.Int64)
		served[i], servers[i] = count, serve(t, newReactor(t, reactor.Config{}), addr, rdmagrpc.ServerConfig{},
			service{unary: func(context.Context, *pb.SimpleRequest) (*pb.SimpleResponse, error) {
				handled.Add(1)
				if count.Add(1)%8 == 0 {
					// Some calls are still running when their server is told to stop.
					time.Sleep(2 * time.Millisecond)
				}
				return &pb.SimpleResponse{}, nil
			}}.register)
	}
	for i := range servers {
		start(i, fmt.Sprintf("127.0.0.%d:0", 11+i))
		addrs = append(addrs, servers[i].Addr().String())
	}
	client := pb.NewTestServiceClient(connect(t, newReactor(t, reactor.Config{}), strings.Join(addrs, ","), rdmagrpc.ClientConfig{}))

	var (
		load      sync.WaitGroup
		stop      atomic.Bool
		succeeded atomic.Int64
	)
	finish := func() {
		stop.Store(true)
		load.Wait()
	}
	defer finish()
	for range 16 {
		load.Go(func() {
			for ; !stop.Load(); succeeded.Add(1) {
				err := unaryError(context.Background(), client)
				if err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	for round := range 2 * len(servers) {
		i := round % len(servers)
		until(t, "the server has load", func() bool { return served[i].Load() > 100 })
		must(t, servers[i].Shutdown(patient(t)))
		start(i, addrs[i])
		until(t, "the new server has load", func() bool { return served[i].Load() > 100 })
	}
	finish()
	if handled.Load() != succeeded.Load() {
		t.Errorf("%d calls ran %d handlers", succeeded.Load(), handled.Load())
	}
}

func TestCallsAvoidABusyServer(t *testing.T) {
	r := newReactor(t, reactor.Config{})
	s := service{duplex: func(stream pb.TestService_FullDuplexCallServer) error {
		<-stream.Context().Done()
		return nil
	}}
	a, b := serve(t, r, anyPort, rdmagrpc.ServerConfig{}, s.register), serve(t, r, anyPort, rdmagrpc.ServerConfig{}, s.register)
	channel := connect(t, r, a.Addr().String()+","+b.Addr().String(), rdmagrpc.ClientConfig{})
	until(t, "both are ready", func() bool { return len(channel.Ready()) == 2 })
	client := pb.NewTestServiceClient(channel)
	answering := func() (all []string) {
		for range 100 {
			var p peer.Peer
			must(t, unaryError(patient(t), client, grpc.Peer(&p)))
			all = append(all, p.Addr.String())
		}
		return slices.Compact(slices.Sorted(slices.Values(all)))
	}
	got := answering()
	if len(got) != 2 {
		t.Errorf("of two idle servers, %v answered", got)
	}
	stream, err := client.FullDuplexCall(patient(t))
	must(t, err)
	busy, _ := peer.FromContext(stream.Context())
	got = answering()
	if len(got) != 1 || got[0] == busy.Addr.String() {
		t.Errorf("%v is busy, and %v answered", busy.Addr, got)
	}
}

func resolverOf(hosts *atomic.Pointer[[]byte]) *net.Resolver { return newResolver(hosts, nil) }

// newResolver answers every question for an IPv4 address from a list of last bytes. One for
// an IPv6 address gets no answer until silence, if not nil, is closed.
func newResolver(hosts *atomic.Pointer[[]byte], silence <-chan struct{}) *net.Resolver {
	answer := func(c net.Conn) {
		defer c.Close()
		var size uint16
		_ = binary.Read(c, binary.BigEndian, &size)
		query := make([]byte, size)
		var m dnsmessage.Message
		_, err := io.ReadFull(c, query)
		if err != nil || m.Unpack(query) != nil {
			return
		}
		if silence != nil && m.Questions[0].Type == dnsmessage.TypeAAAA {
			<-silence
		}
		m.Response, m.Authoritative, m.Additionals = true, true, nil
		last := *hosts.Load()
		if len(last) == 0 {
			m.RCode = dnsmessage.RCodeNameError
		}
		for _, host := range last {
			q := m.Questions[0]
			if q.Type == dnsmessage.TypeA {
				m.Answers = append(m.Answers, dnsmessage.Resource{
					Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}, Body: &dnsmessage.AResource{A: [4]byte{127, 0, 0, host}},
				})
			}
		}
		reply, _ := m.Pack()
		_, _ = c.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
	}
	return &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		go answer(server)
		return client, nil
	}}
}

func TestClientFollowsItsNameAndItsList(t *testing.T) {
	r := newReactor(t, reactor.Config{})
	s := service{duplex: func(stream pb.TestService_FullDuplexCallServer) error {
		_, err := stream.Recv()
		return err
	}}
	port := serve(t, r, "127.0.0.21:0", rdmagrpc.ServerConfig{}, s.register).Addr().Port()
	at := func(host byte) string { return fmt.Sprintf("127.0.0.%d:%d", host, port) }
	serve(t, r, at(22), rdmagrpc.ServerConfig{}, s.register)

	var hosts atomic.Pointer[[]byte]
	hosts.Store(&[]byte{})
	name, cfg := fmt.Sprintf("Fleet.Test.:%d", port), rdmagrpc.ClientConfig{Refresh: 10 * time.Millisecond, Conn: conn.Config{Resolver: resolverOf(&hosts)}}
	_, dialErr := rdmagrpc.Dial(patient(t), r, name, cfg)
	if !errors.As(dialErr, new(*net.DNSError)) || !strings.Contains(dialErr.Error(), "no such host") {
		t.Fatalf("a dial of an unknown name gave %v", dialErr)
	}
	channel := connect(t, r, name, cfg)
	client := pb.NewTestServiceClient(channel)
	expectStatus(t, unaryError(patient(t), client), codes.Unavailable, "no such host")
	expectReady := func(want ...string) {
		t.Helper()
		until(t, fmt.Sprint(want, " are ready"), func() bool { return slices.Equal(slices.Sorted(slices.Values(channel.Ready())), want) })
	}

	hosts.Store(&[]byte{21})
	stream, err := client.FullDuplexCall(patient(t), grpc.WaitForReady(true))
	must(t, err)
	hosts.Store(&[]byte{21, 22})
	expectReady(at(21), at(22))
	hosts.Store(&[]byte{22})
	expectReady(at(22))
	// The server that has left still finishes its stream.
	must(t, stream.Send(&pb.StreamingOutputCallRequest{}))
	_, recvErr := stream.Recv()
	if recvErr != io.EOF { //nolint:errorlint // gRPC promises this very value.
		t.Errorf("the stream ended with %v", recvErr)
	}

	must(t, channel.Update(at(21)))
	var p peer.Peer
	must(t, unaryError(patient(t), client, grpc.Peer(&p)))
	if p.Addr.String() != at(21) {
		t.Errorf("%v answered after the list had changed", p.Addr)
	}
}

func TestClientNeedsNoAnswerForIPv6AndFollowsAServerThatMoves(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	r := newReactor(t, reactor.Config{})
	old := serve(t, r, "127.0.0.31:0", rdmagrpc.ServerConfig{}, service{}.register)
	port := old.Addr().Port()
	var hosts atomic.Pointer[[]byte]
	hosts.Store(&[]byte{31})
	// No timeout and no regular lookup comes to the rescue within the test's patience.
	cfg := rdmagrpc.ClientConfig{Refresh: time.Hour, Conn: conn.Config{Resolver: newResolver(&hosts, t.Context().Done()), HandshakeTimeout: time.Hour}}
	client := pb.NewTestServiceClient(connect(t, r, fmt.Sprint("dns:///fleet.test.:", port), cfg))
	must(t, unaryError(patient(t), client))

	// The record changes only after the lookup that the loss of the server has brought.
	old.GracefulStop()
	time.AfterFunc(1500*time.Millisecond, func() { hosts.Store(&[]byte{32}) })
	serve(t, r, fmt.Sprint("127.0.0.32:", port), rdmagrpc.ServerConfig{}, service{}.register)
	must(t, unaryError(patient(t), client, grpc.WaitForReady(true)))
}

func TestClientFollowsTheHealthService(t *testing.T) {
	r, checks := newReactor(t, reactor.Config{}), health.NewServer()
	checks.SetServingStatus("store", healthpb.HealthCheckResponse_NOT_SERVING)
	checked := serve(t, r, anyPort, rdmagrpc.ServerConfig{}, func(s grpc.ServiceRegistrar) {
		service{}.register(s)
		healthpb.RegisterHealthServer(s, checks)
	})
	unchecked := serve(t, r, anyPort, rdmagrpc.ServerConfig{}, service{}.register).Addr().String()
	channel := connect(t, r, checked.Addr().String(), rdmagrpc.ClientConfig{HealthCheck: true, HealthService: "store"})
	client := pb.NewTestServiceClient(channel)
	expectStatus(t, unaryError(patient(t), client), codes.Unavailable, "NOT_SERVING")
	checks.SetServingStatus("store", healthpb.HealthCheckResponse_SERVING)
	must(t, unaryError(patient(t), client, grpc.WaitForReady(true)))

	must(t, channel.Update("passthrough:///"+checked.Addr().String()+","+unchecked))
	until(t, "both are ready", func() bool { return len(channel.Ready()) == 2 })
	checks.SetServingStatus("store", healthpb.HealthCheckResponse_NOT_SERVING)
	until(t, "only the other is ready", func() bool { return slices.Equal(channel.Ready(), []string{unchecked}) })
	// The client's own Watch does not hold the server up.
	must(t, checked.Shutdown(patient(t)))
}
