//go:build linux

package integration

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// fragile is two reactors whose connections are resumable, and break on request.
type fragile struct {
	t                    *testing.T
	client, server       *reactor.Reactor
	clientCfg, serverCfg conn.Config
	provider             *faulttest.Provider
	resumed              chan conn.Break
}

func withAndWithoutTLS(t *testing.T, test func(*testing.T, *fragile)) {
	for _, encrypted := range []bool{false, true} {
		t.Run(fmt.Sprint("TLS=", encrypted), func(t *testing.T) {
			testenv.CheckLeaks(t)
			f := &fragile{t: t, provider: faulttest.Wrap(testenv.Provider(), 1), resumed: make(chan conn.Break, 1000)}
			f.client, f.server = testbed.Reactor(t, reactor.Config{Provider: f.provider}), testbed.Reactor(t, reactor.Config{})
			f.serverCfg = conn.Config{Resume: testenv.Patience, BreakTimeout: time.Minute, Spread: []*reactor.Reactor{testbed.Reactor(t, reactor.Config{}), f.server}}
			f.clientCfg = conn.Config{Resume: testenv.Patience, BreakTimeout: time.Minute, OnResume: func(_ *conn.Conn, b conn.Break) { f.resumed <- b }}
			if encrypted {
				f.clientCfg.TLS, f.serverCfg.TLS = testbed.MutualTLS(t, testenv.Addr().String())
			}
			test(t, f)
		})
	}
}

// breakLink waits until the client has resumed.
func (f *fragile) breakLink() {
	f.provider.Post(func(s *faulttest.Stack) {
		for _, id := range s.IDs() {
			s.Break(id)
		}
	})
	testbed.Receive(f.t, f.resumed)
}

func TestStreamOutlivesItsLinks(t *testing.T) {
	withAndWithoutTLS(t, func(t *testing.T, f *fragile) {
		ln, err := stream.Listen(f.server, testenv.HostPort(0), stream.Config{Conn: f.serverCfg})
		testbed.Must(t, err)
		defer ln.Close()
		c, err := stream.Dial(testbed.Context(t), f.client, ln.Addr().String(), stream.Config{Conn: f.clientCfg})
		testbed.Must(t, err)
		defer c.Close()
		accepted, err := ln.Accept()
		testbed.Must(t, err)
		const parts = 3
		sent, ended := testbed.Payload(1, parts*testbed.Scale(4<<20, 300_000)), make(chan error, 2)
		go func() {
			_, err := io.Copy(accepted, accepted)
			ended <- errors.Join(err, accepted.Close())
		}()
		go func() {
			_, err := c.Write(sent)
			ended <- errors.Join(err, c.CloseWrite())
		}()
		var got bytes.Buffer
		for part := range parts {
			if part > 0 {
				f.breakLink()
			}
			_, err := io.CopyN(&got, c, int64(len(sent)/parts/8))
			testbed.Must(t, err)
		}
		_, err = io.Copy(&got, c)
		testbed.Must(t, errors.Join(err, <-ended, <-ended))
		if !bytes.Equal(got.Bytes(), sent) {
			t.Errorf("got %d bytes that are not the %d sent", got.Len(), len(sent))
		}
	})
}

func TestCallInFlightAcrossABreakRunsOnce(t *testing.T) {
	withAndWithoutTLS(t, func(t *testing.T, f *fragile) {
		var runs atomic.Int32
		entered, release := make(chan struct{}, 10), make(chan struct{})
		server, err := rpc.Listen(f.server, testenv.HostPort(0), rpc.ServerConfig{Conn: f.serverCfg, Methods: map[string]rpc.Handler{
			"wait": rpc.OnWorker(func(r rpc.Request) {
				runs.Add(1)
				entered <- struct{}{}
				<-release
				_ = r.Reply([]byte("answer"))
			}),
		}})
		testbed.Must(t, err)
		defer server.Close()
		client, err := rpc.Dial(testbed.Context(t), f.client, server.Addr().String(), rpc.ClientConfig{Conn: f.clientCfg})
		testbed.Must(t, err)
		defer client.Close()
		answered := make(chan string)
		go func() {
			answer, err := client.Call(testbed.Context(t), "wait", nil)
			answered <- fmt.Sprintf("%s, %v", answer, err)
		}()
		testbed.Receive(t, entered)
		f.breakLink()
		close(release)
		got := testbed.Receive(t, answered)
		if got != "answer, <nil>" || runs.Load() != 1 {
			t.Errorf("got %s after %d runs", got, runs.Load())
		}
	})
}

func TestGRPCStreamOutlivesItsLink(t *testing.T) {
	withAndWithoutTLS(t, func(t *testing.T, f *fragile) {
		ln, err := stream.Listen(f.server, testenv.HostPort(0), stream.Config{Conn: f.serverCfg})
		testbed.Must(t, err)
		cc := serveGRPC(t, ln, f.dialStream, insecure.NewCredentials(), insecure.NewCredentials())
		call, err := pb.NewTestServiceClient(cc).FullDuplexCall(testbed.Context(t))
		testbed.Must(t, err)
		for _, size := range []int32{10, 100_000} {
			testbed.Must(t, call.Send(&pb.StreamingOutputCallRequest{ResponseParameters: []*pb.ResponseParameters{{Size: size}}}))
			if size > 10 {
				f.breakLink()
			}
			got, err := call.Recv()
			if len(got.GetPayload().GetBody()) != int(size) {
				t.Fatalf("got %d bytes, %v", len(got.GetPayload().GetBody()), err)
			}
		}
	})
}

func (f *fragile) dialStream(ctx context.Context, addr string) (net.Conn, error) {
	return stream.Dial(ctx, f.client, addr, stream.Config{Conn: f.clientCfg})
}

func TestPeerDoesNotWaitForAReactorThatHasClosed(t *testing.T) {
	for _, clientEnds := range []bool{true, false} {
		cfg := conn.Config{Resume: time.Hour, BreakTimeout: time.Minute}
		p := testbed.Connect(t, cfg, cfg)
		ends, stays := p.Client, p.Server
		if !clientEnds {
			ends, stays = stays, ends
		}
		// After these, no control frame awaits an answer.
		for _, way := range [][2]testbed.End{{ends, stays}, {stays, ends}} {
			testbed.Must(t, way[0].Send(nil))
			testbed.Receive(t, way[1].Messages)
		}
		testbed.Must(t, ends.Reactor().Close())
		err := testbed.Receive(t, stays.Closed)
		if !errors.Is(err, conn.ErrPeerDisconnected) {
			t.Errorf("got %v", err)
		}
	}
}
