//go:build linux

package rdmagrpc_test

import (
	"context"
	"encoding/binary"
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
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/peer"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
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
	finish := func() { stop.Store(true); load.Wait() }
	defer finish()
	for range 16 {
		load.Go(func() {
			for ; !stop.Load(); succeeded.Add(1) {
				if err := unaryError(context.Background(), client); err != nil {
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
	if finish(); handled.Load() != succeeded.Load() {
		t.Errorf("%d calls ran %d handlers", succeeded.Load(), handled.Load())
	}
}

func TestCallsAvoidABusyServer(t *testing.T) {
	r := newReactor(t, reactor.Config{})
	s := service{duplex: func(stream pb.TestService_FullDuplexCallServer) error { <-stream.Context().Done(); return nil }}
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
	if got := answering(); len(got) != 2 {
		t.Errorf("of two idle servers, %v answered", got)
	}
	stream, err := client.FullDuplexCall(patient(t))
	must(t, err)
	busy, _ := peer.FromContext(stream.Context())
	if got := answering(); len(got) != 1 || got[0] == busy.Addr.String() {
		t.Errorf("%v is busy, and %v answered", busy.Addr, got)
	}
}

// resolverOf answers every question for an IPv4 address from a list of last bytes.
func resolverOf(hosts *atomic.Pointer[[]byte]) *net.Resolver {
	answer := func(c net.Conn) {
		defer c.Close()
		var size uint16
		_ = binary.Read(c, binary.BigEndian, &size)
		query := make([]byte, size)
		var m dnsmessage.Message
		if _, err := io.ReadFull(c, query); err != nil || m.Unpack(query) != nil {
			return
		}
		m.Response, m.Authoritative, m.Additionals = true, true, nil
		last := *hosts.Load()
		if len(last) == 0 {
			m.RCode = dnsmessage.RCodeNameError
		}
		for _, host := range last {
			if q := m.Questions[0]; q.Type == dnsmessage.TypeA {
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
	s := service{duplex: func(stream pb.TestService_FullDuplexCallServer) error { _, err := stream.Recv(); return err }}
	port := serve(t, r, "127.0.0.21:0", rdmagrpc.ServerConfig{}, s.register).Addr().Port()
	at := func(host byte) string { return fmt.Sprintf("127.0.0.%d:%d", host, port) }
	serve(t, r, at(22), rdmagrpc.ServerConfig{}, s.register)

	var hosts atomic.Pointer[[]byte]
	hosts.Store(&[]byte{})
	name, cfg := fmt.Sprintf("Fleet.Test.:%d", port), rdmagrpc.ClientConfig{Refresh: 10 * time.Millisecond, Conn: conn.Config{Resolver: resolverOf(&hosts)}}
	if _, err := rdmagrpc.Dial(patient(t), r, name, cfg); err == nil || !strings.Contains(err.Error(), "no such host") {
		t.Fatalf("a dial of an unknown name gave %v", err)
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
	if _, err := stream.Recv(); err != io.EOF { //nolint:errorlint // gRPC promises this very value.
		t.Errorf("the stream ended with %v", err)
	}

	must(t, channel.Update(at(21)))
	var p peer.Peer
	if must(t, unaryError(patient(t), client, grpc.Peer(&p))); p.Addr.String() != at(21) {
		t.Errorf("%v answered after the list had changed", p.Addr)
	}
}
