//go:build linux

package integration

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/badlink"
	roundtrip "github.com/rdmareactor/rdmareactor/tests/internal/echo"
	"github.com/rdmareactor/rdmareactor/tests/internal/traffic"
)

const drainWorkers = 4

// drainLoad keeps a server busy, and counts what becomes of its requests.
type drainLoad struct {
	*setup
	ctx  context.Context
	seed uint64
	// given counts the requests that have reached a callback or a handler.
	given, answered atomic.Int64
	workers         sync.WaitGroup
	// beforeClientDrain stops the load that a drain would count as lost.
	beforeClientDrain func()
}

var drainLoads = map[string]func(*drainLoad){
	"messages": (*drainLoad).messages, "streams": (*drainLoad).streams, "calls": (*drainLoad).calls,
	"gRPC": (*drainLoad).grpc, "transfers": (*drainLoad).transfers,
}

func TestDrainUnderLoadAnswersEveryRequest(t *testing.T) {
	type drainCase struct {
		combination
		ends string
	}
	var all []drainCase
	for _, c := range combinations(layerNames, onlyProvider) {
		if c.refusal() == "" {
			all = append(all, drainCase{c, "client"}, drainCase{c, "server"}, drainCase{c, "both"})
		}
	}
	random := rand.New(rand.NewPCG(*seed, 0))
	random.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	for _, c := range all[:bed.Scale(len(all), 5)] {
		warmUp, seed := 10+random.Int64N(60), random.Uint64()
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			t.Parallel()
			l := startDrainLoad(t, c.combination, seed, warmUp)
			err := l.drain(l.ctx, c.ends)
			l.workers.Wait()
			if err != nil || l.given.Load() != l.answered.Load() {
				t.Errorf("%d requests were given and %d answered, and the drain returned %v", l.given.Load(), l.answered.Load(), err)
			}
		})
	}
}

func TestDrainThatItsContextCutsShortFails(t *testing.T) {
	for layer := range drainLoads {
		for _, ends := range []string{"client", "server"} {
			t.Run(layer+" "+ends, func(t *testing.T) {
				t.Parallel()
				l := startDrainLoad(t, combination{layer: layer}, *seed, 10)
				// With the peer's loop held up, the work under way cannot be finished.
				held, release := make(chan struct{}), make(chan struct{})
				bed.Must(t, map[string]*reactor.Reactor{"client": l.server, "server": l.client}[ends].Post(func() {
					close(held)
					<-release
				}))
				<-held
				ctx, cancel := context.WithTimeout(l.ctx, testenv.Patience/300)
				defer cancel()
				err := l.drain(ctx, ends)
				close(release)
				if !errors.Is(err, context.DeadlineExceeded) {
					t.Errorf("the drain returned %v", err)
				}
				bed.Must(t, errors.Join(l.client.Shutdown(l.ctx), l.server.Shutdown(l.ctx)))
				l.workers.Wait()
			})
		}
	}
}

func TestDialThatADrainEndsSaysThatTheReactorHasClosed(t *testing.T) {
	t.Parallel()
	client, requested := bed.Reactor(t, reactor.Config{}), make(chan struct{})
	ln := bed.Listen(t, bed.Reactor(t, reactor.Config{}), conn.Config{OnRequest: func(*conn.Request) { close(requested) }})
	failed := make(chan error, 1)
	_, err := conn.Start(t.Context(), client, ln.Addr().String(), conn.Config{OnDialError: func(_ *conn.Conn, err *conn.DialError) { failed <- err }})
	bed.Must(t, err)
	bed.Receive(t, requested)
	bed.Must(t, client.Drain(bed.Context(t)))
	err = bed.Receive(t, failed)
	if !errors.Is(err, reactor.ErrClosed) {
		t.Errorf("the dial gave %v", err)
	}
}

func startDrainLoad(t *testing.T, c combination, seed uint64, warmUp int64) *drainLoad {
	l := &drainLoad{setup: newSetup(t, c, badlink.Conditions{}), ctx: bed.Context(t), seed: seed, beforeClientDrain: func() {}}
	drainLoads[c.layer](l)
	bed.Until(t, "the load is under way", func() bool { return l.answered.Load() >= warmUp })
	return l
}

func (l *drainLoad) drain(ctx context.Context, ends string) error {
	var (
		clientErr, serverErr error
		drains               sync.WaitGroup
	)
	if ends != "server" {
		l.beforeClientDrain()
		drains.Go(func() { clientErr = l.client.Drain(ctx) })
	}
	if ends != "client" {
		drains.Go(func() { serverErr = l.server.Drain(ctx) })
	}
	drains.Wait()
	return errors.Join(clientErr, serverErr)
}

// request returns a worker's nth, which is at least eight bytes long.
func (l *drainLoad) request(worker, n int) []byte {
	random := rand.New(rand.NewPCG(l.seed, uint64(worker<<32|n)))
	return bed.Payload(n, 8+random.IntN([]int{100, 100, 5000, 70_000}[random.IntN(4)]))
}

// work has requests answered, one after another, until one fails.
func (l *drainLoad) work(worker int, exchange roundtrip.Func, finish func()) {
	l.workers.Go(func() {
		defer finish()
		for n := 0; ; n++ {
			request := l.request(worker, n)
			reply, err := exchange(request)
			if err != nil {
				return
			}
			if !bytes.Equal(reply, request) {
				l.t.Errorf("a request of %d bytes got another's reply", len(request))
			}
			l.answered.Add(1)
		}
	})
}

// handle counts a request, and gives a drain the chance to begin while it is unanswered.
func (l *drainLoad) handle() {
	l.given.Add(1)
	runtime.Gosched()
}

func (l *drainLoad) messages() {
	l.serverCfg.OnMessage = func(c *conn.Conn, m conn.Message) {
		if m.Bytes()[0]%2 == 0 {
			l.given.Add(1)
			bed.Echo(c, m)
			return
		}
		request := m.Retain()
		go func() {
			defer request.Release()
			l.handle()
			_ = c.SendWait(l.ctx, request.Bytes())
		}()
	}
	ln := bed.Listen(l.t, l.server, l.serverCfg)
	sending, stop := context.WithCancel(l.ctx)
	var senders sync.WaitGroup
	l.beforeClientDrain = func() {
		stop()
		senders.Wait()
	}
	for worker := range drainWorkers {
		cfg, inFlight := l.clientCfg, make(chan struct{}, 16)
		cfg.OnMessage = func(*conn.Conn, conn.Message) {
			l.answered.Add(1)
			<-inFlight
		}
		c := bed.Dial(l.t, l.client, ln, cfg)
		l.workers.Go(func() { <-c.Done() })
		senders.Go(func() {
			for n := 0; ; n++ {
				select {
				case inFlight <- struct{}{}:
				case <-sending.Done():
					return
				}
				if c.SendWait(sending, l.request(worker, n)) != nil {
					return
				}
			}
		})
	}
	l.t.Cleanup(l.beforeClientDrain)
}

func (l *drainLoad) streams() {
	ln, err := stream.Listen(l.server, testenv.HostPort(0), stream.Config{Conn: l.serverCfg})
	bed.Must(l.t, err)
	for worker := range drainWorkers {
		c, err := stream.Dial(l.ctx, l.client, ln.Addr().String(), stream.Config{Conn: l.clientCfg})
		bed.Must(l.t, err)
		accepted, err := ln.Accept()
		bed.Must(l.t, err)
		l.workers.Go(func() { l.serveStream(accepted) })
		l.work(worker, func(request []byte) ([]byte, error) {
			binary.BigEndian.PutUint32(request, uint32(len(request)))
			return roundtrip.Stream(c, request)
		}, func() { _ = c.Close() })
	}
}

// serveStream echoes requests that begin with their length.
func (l *drainLoad) serveStream(c net.Conn) {
	defer c.Close()
	for {
		request := make([]byte, 4)
		_, err := io.ReadFull(c, request)
		if err != nil {
			return
		}
		l.handle()
		request = append(request, make([]byte, binary.BigEndian.Uint32(request)-4)...)
		_, err = io.ReadFull(c, request[4:])
		if err != nil {
			return
		}
		_, _ = c.Write(request)
	}
}

func (l *drainLoad) calls() {
	serve := func(r rpc.Request) {
		l.handle()
		_ = r.Reply(r.Body())
	}
	server, err := rpc.Listen(l.server, testenv.HostPort(0), rpc.ServerConfig{Conn: l.serverCfg, Methods: map[string]rpc.Handler{
		"0": rpc.OnLoop(serve), "1": rpc.OnWorker(serve), "2": rpc.OnGoroutine(serve),
	}})
	bed.Must(l.t, err)
	for worker := range drainWorkers {
		client, err := rpc.Dial(l.ctx, l.client, server.Addr().String(), rpc.ClientConfig{Conn: l.clientCfg})
		bed.Must(l.t, err)
		l.work(worker, func(request []byte) ([]byte, error) {
			return client.Call(l.ctx, fmt.Sprint(request[0]%3), request)
		}, func() {})
	}
}

func (l *drainLoad) grpc() {
	count := func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		l.handle()
		return handler(ctx, request)
	}
	server := rdmagrpc.NewServer(rdmagrpc.ServerConfig{Conn: l.serverCfg, UnaryInterceptors: []grpc.UnaryServerInterceptor{count}})
	roundtrip.RegisterGRPC(server)
	bed.Must(l.t, server.Listen(l.server, testenv.HostPort(0)))
	client, err := rdmagrpc.Dial(l.ctx, l.client, server.Addr().String(), rdmagrpc.ClientConfig{Conn: l.clientCfg})
	bed.Must(l.t, err)
	for worker := range drainWorkers {
		l.work(worker, func(request []byte) ([]byte, error) { return roundtrip.GRPC(l.ctx, client, request) }, func() {})
	}
}

// transfers counts a batch as given when its notice has reached the server.
func (l *drainLoad) transfers() {
	server, err := transfer.Listen(l.server, []string{testenv.HostPort(0)}, transfer.ServerConfig{
		Conn: l.serverCfg, OnNotice: func(transfer.Peer, []byte) { l.handle() },
	})
	bed.Must(l.t, err)
	_, err = server.Publish("memory", make([]byte, drainWorkers*traffic.MaxSize), transfer.RegionConfig{Access: conn.RemoteWrite})
	bed.Must(l.t, err)
	client, err := transfer.Dial(l.ctx, l.client, []string{server.Addrs()[0].String()}, transfer.ClientConfig{Conn: l.clientCfg})
	bed.Must(l.t, err)
	remote, err := client.Open(l.ctx, "memory")
	bed.Must(l.t, err)
	for worker := range drainWorkers {
		local := bed.Register(l.t, make([]byte, traffic.MaxSize), 0)
		l.work(worker, func(request []byte) ([]byte, error) {
			ranges := []transfer.Range{{Remote: worker * traffic.MaxSize, Length: copy(local.Bytes(), request)}}
			return request, remote.Write(l.ctx, transfer.Batch{Local: local, Ranges: ranges, Notice: request[:8]}).Wait()
		}, func() {})
	}
}
