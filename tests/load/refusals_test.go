//go:build linux && !race

package load

import (
	"context"
	"errors"
	"flag"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/reactor"
)

var floods = flag.Bool("floods", false, "go far past the limits, under a cap on memory")

const (
	mebibyte = 1 << 20
	// memoryCap is for both ends together. Several of the floods offer ten times as much.
	memoryCap = 1024 * mebibyte
)

// flood goes far past a limit, and returns the refusal.
type flood struct {
	name string
	// The refusal wraps want, unless that is nil, and has the phrase.
	want   error
	phrase string
	run    func(*testing.T) error
}

var allFloods = []flood{
	{"message size", conn.ErrMessageSize, "67108864", func(t *testing.T) error {
		c, message := pausedConn(t), make([]byte, 64*mebibyte+1)
		return repeat(1000, func() error { return c.Send(message) })
	}},
	{"backlog", conn.ErrBacklogFull, "", func(t *testing.T) error {
		c, message := pausedConn(t), make([]byte, mebibyte)
		return repeat(20_000, func() error { return c.Send(message) })
	}},
	{"windows", nil, "1024", func(t *testing.T) error {
		c, region := pausedConn(t), bed.Register(t, make([]byte, 1), 0)
		return repeat(10_240, func() error { return second(c.Lend(t.Context(), region.All(), conn.RemoteRead)) })
	}},
	{"addresses", conn.ErrAddress, "1024", func(t *testing.T) error {
		addrs := slices.Repeat([]string{bed.VacantAddr(t, newReactor(t))}, 10_240)
		return second(conn.Dial(bed.Context(t), newReactor(t), strings.Join(addrs, ","), conn.Config{}))
	}},
	{"connections", nil, "connections", func(t *testing.T) error {
		return dialMany(t, bed.Listen(t, newReactor(t), conn.Config{MaxConns: 100}))
	}},
	{"handshakes", nil, "handshakes", func(t *testing.T) error {
		ln, r := bed.Listen(t, newReactor(t), conn.Config{OnRequest: func(*conn.Request) {}}), newReactor(t)
		refusals := make(chan error, 5000)
		cfg := conn.Config{NoRetry: true, OnDialError: func(_ *conn.Conn, err *conn.DialError) { refusals <- err }}
		bed.Must(t, repeat(cap(refusals), func() error { return second(conn.Start(t.Context(), r, ln.Addr().String(), cfg)) }))
		return repeat(cap(refusals)-1024, func() error { return bed.Receive(t, refusals) })
	}},
	{"pool", nil, "", func(t *testing.T) error {
		return dialMany(t, bed.Listen(t, bed.Reactor(t, reactor.Config{Pool: pool.Config{MaxBytes: mebibyte}}), conn.Config{}))
	}},
	{"timers", reactor.ErrBusy, "", func(t *testing.T) error {
		r := newReactor(t)
		return repeat(655_360, func() error { return second(r.AfterFunc(testenv.Patience, func() {})) })
	}},
	{"accept queue", nil, "accept queue is full", func(t *testing.T) error {
		ln, err := stream.Listen(newReactor(t), testenv.HostPort(0), stream.Config{})
		bed.Must(t, err)
		r := newReactor(t)
		return repeat(5000, func() error { return second(stream.Dial(t.Context(), r, ln.Addr().String(), stream.Config{})) })
	}},
	{"request size", conn.ErrMessageSize, "4194304", func(t *testing.T) error {
		client, request := stuckClients(t, 1, rpc.OnWorker, rpc.ServerConfig{})[0], make([]byte, 40*mebibyte)
		return repeat(500, func() error { return second(client.Call(bed.Context(t), "stuck", request)) })
	}},
	{"unsent calls", rpc.ErrOverloaded, "", func(t *testing.T) error {
		return goMany(t, stuckClients(t, 1, rpc.OnGoroutine, rpc.ServerConfig{MaxCalls: 1}), 20_000, withBody(mebibyte))
	}},
	{"unsent metadata", rpc.ErrOverloaded, "unsent", func(t *testing.T) error {
		call := rpc.Call{Metadata: rpc.Metadata{"key": {strings.Repeat("x", 60_000)}}}
		return goMany(t, stuckClients(t, 1, rpc.OnGoroutine, rpc.ServerConfig{MaxCalls: 1}), 60_000, call)
	}},
	{"unanswered calls", rpc.ErrOverloaded, "", func(t *testing.T) error {
		return goMany(t, stuckClients(t, 1, rpc.OnGoroutine, rpc.ServerConfig{}), 655_360, withBody(1))
	}},
	{"queue of the workers", rpc.ErrOverloaded, "", func(t *testing.T) error {
		return goMany(t, stuckClients(t, 10, rpc.OnWorker, rpc.ServerConfig{}), 1024, withBody(1000))
	}},
	{"memory of a server", rpc.ErrOverloaded, "", func(t *testing.T) error {
		return goMany(t, stuckClients(t, 10, rpc.OnGoroutine, rpc.ServerConfig{MaxHeld: 32 * mebibyte}), 1000, withBody(8<<10))
	}},
	{"batches", conn.ErrBacklogFull, "4096", func(t *testing.T) error {
		server, client := transferPair(t)
		remote, err := client.Open(t.Context(), "region")
		bed.Must(t, err)
		batch := transfer.Batch{Local: bed.Register(t, make([]byte, 1), conn.LocalWrite), Ranges: []transfer.Range{{Length: 1}}}
		holdUp(t, server)
		var last *transfer.Transfer
		for range 40_960 {
			last = remote.Read(t.Context(), batch)
		}
		return last.Wait()
	}},
	{"open regions", conn.ErrBacklogFull, "131072", func(t *testing.T) error {
		_, client := transferPair(t)
		names := slices.Repeat([]string{"region"}, 16_384)
		return repeat(80, func() error { return second(client.OpenAll(t.Context(), names)) })
	}},
	{"listings", conn.ErrBacklogFull, "1024", func(t *testing.T) error {
		server, client := transferPair(t)
		holdUp(t, server)
		refusals := make(chan error, 10_240)
		for range cap(refusals) {
			go func() { refusals <- second(client.List(t.Context(), "")) }()
		}
		return repeat(cap(refusals)-1024, func() error { return bed.Receive(t, refusals) })
	}},
}

func TestFloodsAreRefusedClearlyUnderACapOnMemory(t *testing.T) {
	if !*floods {
		t.Skip("it needs -floods")
	}
	if testenv.Aside(t) {
		return
	}
	bed.Must(t, unix.Setrlimit(unix.RLIMIT_DATA, &unix.Rlimit{Cur: memoryCap, Max: memoryCap}))
	for _, f := range allFloods {
		t.Run(f.name, func(t *testing.T) {
			debug.FreeOSMemory()
			var err error
			before := liveMemory()
			took := processTimeOf(func() { err = f.run(t) })
			t.Logf("%v of CPU time, and %d MiB held: %.300v", took, (liveMemory()-before)/mebibyte, err)
			if err == nil || (f.want != nil && !errors.Is(err, f.want)) || !strings.Contains(err.Error(), f.phrase) {
				t.Errorf("want %v, with %q", f.want, f.phrase)
			}
		})
	}
}

// repeat returns the last result.
func repeat(n int, try func() error) (err error) {
	for range n {
		err = try()
	}
	return err
}

func second[T any](_ T, err error) error { return err }

func pausedConn(t *testing.T) *conn.Conn {
	return bed.Dial(t, newReactor(t), bed.Listen(t, newReactor(t), conn.Config{OnOpen: (*conn.Conn).Pause}), conn.Config{})
}

func dialMany(t *testing.T, ln *conn.Listener) error {
	r := newReactor(t)
	return repeat(3000, func() error {
		return second(conn.Dial(t.Context(), r, ln.Addr().String(), conn.Config{NoRetry: true}))
	})
}

// stuckClients have a server that answers nothing.
func stuckClients(t *testing.T, n int, on func(func(rpc.Request)) rpc.Handler, cfg rpc.ServerConfig) (all []*rpc.Client) {
	cfg.Fallback = on(func(r rpc.Request) { <-r.Context().Done() })
	server, err := rpc.Listen(newReactor(t), testenv.HostPort(0), cfg)
	bed.Must(t, err)
	r := newReactor(t)
	for range n {
		client, err := rpc.Dial(bed.Context(t), r, server.Addr().String(), rpc.ClientConfig{})
		bed.Must(t, err)
		all = append(all, client)
	}
	return all
}

func withBody(size int) rpc.Call { return rpc.Call{Body: make([]byte, size)} }

// goMany starts calls on each client, and returns the first refusal by either end.
func goMany(t *testing.T, clients []*rpc.Client, calls int, call rpc.Call) error {
	first := make(chan error, 1)
	note := func(_ rpc.Reply, err error) {
		select {
		case first <- err:
		default:
		}
	}
	call.Method = "stuck"
	for _, client := range clients {
		for range calls {
			err := client.Go(context.Background(), call, note)
			if err != nil {
				note(rpc.Reply{}, err)
			}
		}
	}
	return bed.Receive(t, first)
}

func transferPair(t *testing.T) (serverSide *reactor.Reactor, client *transfer.Client) {
	serverSide = newReactor(t)
	server, err := transfer.Listen(serverSide, []string{testenv.HostPort(0)}, transfer.ServerConfig{})
	bed.Must(t, err)
	bed.Must(t, second(server.Publish("region", make([]byte, 1), transfer.RegionConfig{Access: conn.RemoteRead})))
	client, err = transfer.Dial(bed.Context(t), newReactor(t), []string{server.Addrs()[0].String()}, transfer.ClientConfig{})
	bed.Must(t, err)
	return serverSide, client
}

// holdUp stops a loop until the test ends.
func holdUp(t *testing.T, r *reactor.Reactor) {
	held := make(chan struct{})
	bed.Must(t, r.Post(func() {
		close(held)
		<-t.Context().Done()
	}))
	<-held
}

func TestUnsentCallsHoldNoMoreThanTheirLimit(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	const limit = 256 * mebibyte
	// Half of it is metadata, and its size is just beyond that of a pooled buffer.
	call := rpc.Call{Metadata: rpc.Metadata{"key": {strings.Repeat("x", 33_000)}}, Body: make([]byte, 33_000)}
	clients, before := stuckClients(t, 1, rpc.OnGoroutine, rpc.ServerConfig{MaxCalls: 1}), liveMemory()
	err := goMany(t, clients, 10_000, call)
	held := liveMemory() - before
	if !errors.Is(err, rpc.ErrOverloaded) || held > limit*5/4 {
		t.Errorf("%d MiB are held, and the refusal is %v", held/mebibyte, err)
	}
}
