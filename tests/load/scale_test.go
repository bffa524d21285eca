//go:build linux && !race

package load

import (
	"context"
	"fmt"
	"io"
	"net"
	"runtime"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/echo"
)

// BenchmarkScale opens, uses and drains a usual number of each thing, and ten times as many.
// Growth is linear where the figures for each stay the same. They cover both ends.
func BenchmarkScale(b *testing.B) {
	for _, c := range []struct {
		name  string
		usual int
		open  func(*scale)
	}{
		{"connections", 900, (*scale).connections},
		{"streams", 900, (*scale).streams},
		{"plain-clients", 900, (*scale).plainClients},
		{"call-clients", 900, (*scale).callClients},
		{"call-streams", 4000, (*scale).callStreams},
		{"bulk-calls", 4000, (*scale).bulkCalls},
		{"regions", 10_000, (*scale).regions},
		{"transfer-clients", 500, (*scale).transferClients},
	} {
		for _, n := range []int{c.usual, 10 * c.usual} {
			b.Run(fmt.Sprintf("%s/%d", c.name, n), func(b *testing.B) {
				for b.Loop() {
					measureScale(b, n, c.open)
				}
			})
		}
	}
}

// scale is n of something between two reactors.
type scale struct {
	*testing.B
	n              int
	client, server *reactor.Reactor
	// release lets go of what a drain would wait for.
	release func()
}

func measureScale(b *testing.B, n int, open func(*scale)) {
	s := &scale{B: b, n: n, client: bed.Reactor(b, reactor.Config{}), server: bed.Reactor(b, reactor.Config{}), release: func() {}}
	before := liveMemory()
	opening := processTimeOf(func() { open(s) })
	held := liveMemory() - before
	draining := processTimeOf(func() {
		s.release()
		bed.Must(b, s.server.Drain(b.Context()))
		bed.Must(b, s.client.Drain(b.Context()))
	})
	each := float64(n)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(opening.Microseconds())/each, "cpu-µs/use")
	b.ReportMetric(float64(draining.Microseconds())/each, "cpu-µs/drain")
	b.ReportMetric(float64(held)/each, "B/each")
}

func liveMemory() int64 {
	// The second collection empties each sync.Pool.
	runtime.GC()
	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc + m.StackInuse)
}

func processTimeOf(work func()) time.Duration {
	var before, after unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &before)
	work()
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &after)
	return time.Duration(after.Nano() - before.Nano())
}

// each runs n pieces of work, a few hundred at a time.
func (s *scale) each(work func(i int) error) {
	const workers = 256
	results := make(chan error, workers)
	for first := range workers {
		go func() {
			var err error
			for i := first; i < s.n && err == nil; i += workers {
				err = work(i)
			}
			results <- err
		}()
	}
	s.await(results, workers)
}

func (s *scale) await(results <-chan error, n int) {
	for range n {
		bed.Must(s, <-results)
	}
}

var greeting = []byte("hello")

func (s *scale) connections() {
	ln := bed.Listen(s, s.server, conn.Config{OnMessage: bed.Echo})
	echoes := make(chan struct{}, s.n)
	cfg := conn.Config{
		OnOpen:    func(c *conn.Conn) { _ = c.Send(greeting) },
		OnMessage: func(*conn.Conn, conn.Message) { echoes <- struct{}{} },
	}
	for range s.n {
		_, err := conn.Start(s.Context(), s.client, ln.Addr().String(), cfg)
		bed.Must(s, err)
	}
	for range s.n {
		bed.Receive(s, echoes)
	}
}

func (s *scale) streams() { s.echoOver(stream.Dialer{Reactor: s.client}.DialContext) }

func (s *scale) plainClients() { s.echoOver(new(net.Dialer).DialContext) }

func (s *scale) echoOver(dial func(ctx context.Context, network, addr string) (net.Conn, error)) {
	ln, err := stream.Listen(s.server, testenv.HostPort(0), stream.Config{PlainTCP: true})
	bed.Must(s, err)
	go func() {
		for {
			c, err := ln.Accept()
			if err != nil {
				return
			}
			go func() {
				defer c.Close()
				_, _ = io.CopyBuffer(struct{ io.Writer }{c}, struct{ io.Reader }{c}, make([]byte, len(greeting)))
			}()
		}
	}()
	all := make([]net.Conn, s.n)
	s.each(func(i int) (err error) {
		all[i], err = dial(s.Context(), "tcp", ln.Addr().String())
		if err == nil {
			_, err = echo.Stream(all[i], greeting)
		}
		return err
	})
	s.release = func() { s.each(func(i int) error { return all[i].Close() }) }
}

func (s *scale) serveCalls(handler rpc.Handler) (addr string) {
	server, err := rpc.Listen(s.server, testenv.HostPort(0), rpc.ServerConfig{MaxCalls: s.n, Fallback: handler})
	bed.Must(s, err)
	return server.Addr().String()
}

func (s *scale) callClients() {
	addr := s.serveCalls(rpc.OnWorker(func(r rpc.Request) { _ = r.Reply(r.Body()) }))
	s.each(func(int) error {
		client, err := rpc.Dial(s.Context(), s.client, addr, rpc.ClientConfig{})
		if err == nil {
			_, err = client.Call(s.Context(), "echo", greeting)
		}
		return err
	})
}

func (s *scale) callStreams() {
	client, err := rpc.Dial(s.Context(), s.client, s.serveCalls(rpc.OnGoroutine(func(r rpc.Request) {
		_ = r.Stream().Send(greeting)
		_, _ = r.Stream().Recv()
		_ = r.Reply(nil)
	})), rpc.ClientConfig{})
	bed.Must(s, err)
	all := make([]*rpc.ClientStream, s.n)
	s.each(func(i int) (err error) {
		all[i], err = client.Open(s.Context(), rpc.Call{Method: "wait"})
		if err == nil {
			_, err = all[i].Recv()
		}
		return err
	})
	s.release = func() {
		s.each(func(i int) error {
			all[i].CloseSend()
			_, _ = all[i].Recv()
			return nil
		})
	}
}

// bulkCalls has them all under way at once, which is far more than there are windows.
func (s *scale) bulkCalls() {
	const size = 64
	from, into := bed.Register(s, make([]byte, size), 0), bed.Register(s, make([]byte, s.n*size), conn.LocalWrite)
	pushed, answer := make(chan error, s.n), make(chan struct{})
	client, err := rpc.Dial(s.Context(), s.client, s.serveCalls(rpc.OnGoroutine(func(r rpc.Request) {
		pushed <- r.Push(0, from.All())
		<-answer
		_ = r.Reply(nil)
	})), rpc.ClientConfig{})
	bed.Must(s, err)
	answered := make(chan error, s.n)
	for i := range s.n {
		go func() {
			_, err := client.Do(s.Context(), rpc.Call{Method: "push", Buffer: into.Slice(i*size, size)})
			answered <- err
		}()
	}
	s.await(pushed, s.n)
	s.release = func() {
		close(answer)
		s.await(answered, s.n)
	}
}

// regionSize is enough for a key.
const regionSize = 33 << 10

func (s *scale) serveRegions(names ...string) (addrs []string, replaceAll func()) {
	server, err := transfer.Listen(s.server, []string{testenv.HostPort(0)}, transfer.ServerConfig{})
	bed.Must(s, err)
	memory := make([]byte, regionSize)
	replaceAll = func() {
		for _, name := range names {
			_, err := server.Replace(name, memory, transfer.RegionConfig{Access: conn.RemoteRead})
			bed.Must(s, err)
		}
	}
	replaceAll()
	return []string{server.Addrs()[0].String()}, replaceAll
}

// readTwice reads a byte of each region, before and after its replacement.
func (s *scale) readTwice(remotes []*transfer.Remote, replaceAll func()) {
	local := bed.Register(s, make([]byte, s.n), conn.LocalWrite)
	read := func(i int) error {
		return remotes[i].Read(s.Context(), transfer.Batch{Local: local, Ranges: []transfer.Range{{Local: i, Length: 1}}}).Wait()
	}
	s.each(read)
	replaceAll()
	s.each(read)
}

func (s *scale) regions() {
	names := make([]string, s.n)
	for i := range names {
		names[i] = strconv.Itoa(i)
	}
	addrs, replaceAll := s.serveRegions(names...)
	client, err := transfer.Dial(s.Context(), s.client, addrs, transfer.ClientConfig{})
	bed.Must(s, err)
	_, err = client.List(s.Context(), "")
	bed.Must(s, err)
	remotes, err := client.OpenAll(s.Context(), names)
	bed.Must(s, err)
	s.readTwice(remotes, replaceAll)
}

func (s *scale) transferClients() {
	addrs, replaceAll := s.serveRegions("shared")
	remotes := make([]*transfer.Remote, s.n)
	s.each(func(i int) error {
		client, err := transfer.Dial(s.Context(), s.client, addrs, transfer.ClientConfig{})
		if err == nil {
			remotes[i], err = client.Open(s.Context(), "shared")
		}
		return err
	})
	s.readTwice(remotes, replaceAll)
}
