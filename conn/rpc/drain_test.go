//go:build linux

package rpc_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// The bits of a variant of TestDrainUnderLoadAnswersEveryRequest.
const (
	withTLS = 1 << iota
	withResume
	withSharedMemory
	withSpread
	variants
)

func TestDrainUnderLoadAnswersEveryRequest(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	for variant := 0; variant < variants; variant += testbed.Scale(1, 5) {
		for _, side := range []string{"client", "server", "both"} {
			t.Run(fmt.Sprintf("%s/%04b", side, variant), func(t *testing.T) { drainUnderLoad(t, side, variant) })
		}
	}
}

func drainUnderLoad(t *testing.T, side string, variant int) {
	var client, server conn.Config
	cfg := reactor.Config{SharedMemory: reactor.SharedMemoryOff}
	if variant&withSharedMemory != 0 {
		cfg.SharedMemory = reactor.SharedMemoryOn
	}
	if variant&withTLS != 0 {
		client.TLS, server.TLS = testbed.MutualTLS(t, testenv.Addr().String())
	}
	if variant&withResume != 0 {
		client.Resume, server.Resume = testenv.Patience, testenv.Patience
	}
	if variant&withSpread != 0 {
		server.Spread = []*reactor.Reactor{testbed.Reactor(t, cfg), testbed.Reactor(t, cfg)}
	}
	var handled, answered atomic.Int64
	methods := map[string]rpc.Handler{"late": rpc.OnLoop(func(r rpc.Request) {
		handled.Add(1)
		body := bytes.Clone(r.Body())
		go func() { _ = r.Reply(body) }()
	})}
	for name, on := range places {
		methods[name] = on(func(r rpc.Request) {
			handled.Add(1)
			echoStream(r)
		})
	}
	clientSide, serverSide := testbed.Reactor(t, cfg), testbed.Reactor(t, cfg)
	s := listen(t, serverSide, testenv.HostPort(0), rpc.ServerConfig{Methods: methods, Conn: server})
	var callers sync.WaitGroup
	for range 2 {
		c := dial(t, clientSide, s, rpc.ClientConfig{Conn: client})
		for seed, method := range []string{"late", "OnLoop", "OnWorker", "OnGoroutine", "stream"} {
			callers.Go(func() {
				random := rand.New(rand.NewPCG(uint64(variant), uint64(seed)))
				for {
					err := echoOnce(testbed.Context(t), c, method, testbed.Payload(seed, 1+random.IntN(1<<random.IntN(18))))
					failure, typed := errors.AsType[*rpc.CallError](err)
					switch {
					case err == nil:
						answered.Add(1)
						continue
					case !typed || failure.MayHaveRun:
						t.Error(err)
					}
					return
				}
			})
		}
	}
	testbed.Until(t, "there is load", func() bool { return answered.Load() > 50 })
	var drains []<-chan error
	if side != "server" {
		drains = append(drains, drainAside(t, clientSide))
	}
	if side != "client" {
		drains = append(drains, drainAside(t, serverSide))
	}
	for _, drained := range drains {
		testbed.Must(t, testbed.Receive(t, drained))
	}
	// Nothing may be left for the other reactors of a drained server to do.
	for _, r := range server.Spread {
		testbed.Must(t, r.Close())
	}
	callers.Wait()
	if handled.Load() != answered.Load() {
		t.Errorf("%d requests were handled, and %d answered", handled.Load(), answered.Load())
	}
}

// echoOnce makes one call, or for the method "stream" a stream of one message.
func echoOnce(ctx context.Context, c *rpc.Client, method string, body []byte) error {
	call := c.Call
	if method == "stream" {
		call = func(ctx context.Context, _ string, body []byte) ([]byte, error) { return exchange(ctx, c, body) }
	}
	reply, err := call(ctx, method, body)
	if err == nil && !bytes.Equal(reply, body) {
		return fmt.Errorf("%d bytes came back as %d others", len(body), len(reply))
	}
	return err
}

func exchange(ctx context.Context, c *rpc.Client, body []byte) ([]byte, error) {
	s, err := c.Open(ctx, rpc.Call{Method: "OnGoroutine"})
	if err != nil {
		return nil, err
	}
	// Recv tells of any failure.
	_ = s.Send(body)
	s.CloseSend()
	var all []byte
	for {
		message, err := s.Recv()
		if err == io.EOF { //nolint:errorlint // A lost connection may wrap it.
			return all, nil
		}
		if err != nil {
			return nil, err
		}
		all = append(all, message...)
	}
}

func TestADrainThatLosesACallFails(t *testing.T) {
	for _, side := range []string{"client", "server"} {
		t.Run(side, func(t *testing.T) {
			reactors := map[string]*reactor.Reactor{"client": testbed.Reactor(t, reactor.Config{}), "server": testbed.Reactor(t, reactor.Config{})}
			held := make(chan rpc.Request, 1)
			s := listen(t, reactors["server"], testenv.HostPort(0), rpc.ServerConfig{Fallback: rpc.OnLoop(func(r rpc.Request) { held <- r })})
			pending := start(testbed.Context(t), dial(t, reactors["client"], s, rpc.ClientConfig{}), rpc.Call{Method: "hold"})
			testbed.Receive(t, held)
			ctx, cancel := context.WithCancel(context.Background())
			cancel()
			expectError(t, reactors[side].Drain(ctx), context.Canceled)
			expectFailure(t, testbed.Receive(t, pending).err, net.ErrClosed, mayHaveRun)
		})
	}
}

func TestAClientThatVanishesBeforeItsFirstCallFailsNoShutdown(t *testing.T) {
	for _, drains := range []bool{false, true} {
		b := &bed{serverSide: testbed.Reactor(t, reactor.Config{}), clientSide: testbed.Reactor(t, reactor.Config{})}
		b.listen(t, testenv.HostPort(0), rpc.ServerConfig{})
		unused, shutDown := b.mockClient(t, greeting), b.server.Shutdown
		if drains {
			shutDown = b.serverSide.Drain
		}
		result := make(chan error, 1)
		go func() { result <- shutDown(testbed.Context(t)) }()
		// This is the GoAway.
		testbed.Receive(t, unused.Messages)
		unused.Abort()
		testbed.Must(t, testbed.Receive(t, result))
	}
}

func TestAShutdownThatLosesAConnectionFails(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	link := works(t, b.client).Conn
	start(testbed.Context(t), b.client, rpc.Call{Method: "hold"})
	testbed.Receive(t, b.held)
	shutdown := make(chan error, 1)
	go func() { shutdown <- b.server.Shutdown(testbed.Context(t)) }()
	testbed.Until(t, "the client is told", func() bool { return !b.client.Ready() })
	link.Abort()
	expectError(t, testbed.Receive(t, shutdown), net.ErrClosed, "did not close cleanly")
}
