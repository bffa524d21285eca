//go:build linux

package integration

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"
	"google.golang.org/grpc"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	roundtrip "github.com/rdmareactor/rdmareactor/tests/internal/echo"
)

// failingCallbacks lists the kinds of callback, each with the number of calls in which one fails.
var failingCallbacks = map[string]int{
	"OnRequest": 12, "OnOpen": 20, "OnMessage": 500, "a layer's OnMessage": 3, "OnWritable": 8, "OnPeerClose": 3, "OnPeerDrain": 2,
	"OnClose": 3, "OnResume": 3, "OnDialError": 2, "Backoff": 2, "Done": 80, "DescribeFunc": 3, "ListenFunc": 2, "ShutdownFunc": 2,
	"Post": 2, "AfterFunc": 2, "OnLoop": 5, "OnWorker": 5, "OnGoroutine": 5, "Go": 5, "a gRPC handler": 3, "OnNotice": 2,
}

// markTest has many connections between two reactors. Every byte on each is its own mark.
type markTest struct {
	*testing.T
	logs           bed.Logs
	client, server *reactor.Reactor
	provider       *faulttest.Provider
	// clientCfgs and serverCfgs are the kinds of connection, in pairs.
	clientCfgs, serverCfgs []conn.Config

	mu     sync.Mutex
	random *rand.Rand
	// failures counts the panics and exits by kind of callback, and exits the latter alone.
	failures map[string]int
	exits    map[string]int
	stopped  bool
}

func (m *markTest) intN(n int) int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.random.IntN(n)
}

// mayFail panics or ends the goroutine, now and then.
func (m *markTest) mayFail(kind string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.stopped || m.random.IntN(failingCallbacks[kind]) != 0 {
		return
	}
	m.failures[kind]++
	if m.failures[kind]%2 == 0 {
		m.exits[kind]++
		runtime.Goexit()
	}
	panic("in " + kind)
}

// untried lists the kinds that have not yet failed in both ways.
func (m *markTest) untried() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(failingCallbacks)), func(kind string) bool { return m.exits[kind] > 0 })
}

func (m *markTest) payload(mark byte) []byte {
	return bytes.Repeat([]byte{mark}, 1+m.intN([]int{100, 3000, 3000, 20_000}[m.intN(4)]))
}

func (m *markTest) check(mark byte, got []byte) {
	if bytes.Count(got, []byte{mark}) != len(got) {
		m.Errorf("connection %d got the bytes %.16x", mark, got)
	}
}

func TestFailingCallbacksSendNothingToAnotherConnection(t *testing.T) {
	if testenv.Paired() {
		t.Skip("it breaks a link by its address, which a paired ID lacks")
	}
	testenv.CheckLeaks(t)
	m := &markTest{T: t, random: rand.New(rand.NewPCG(*seed, 0)), failures: map[string]int{}, exits: map[string]int{}}
	m.provider = faulttest.Wrap(testenv.Provider(), 1)
	m.client = bed.Reactor(t, reactor.Config{Provider: m.provider, Logger: m.logs.Logger()})
	m.server = bed.Reactor(t, reactor.Config{Logger: m.logs.Logger()})
	resumable := conn.Config{Resume: testenv.Patience, BreakTimeout: time.Minute}
	secureClient, secureServer := resumable, resumable
	secureClient.TLS, secureServer.TLS = bed.MutualTLS(t, testenv.Addr().String())
	m.clientCfgs = []conn.Config{{}, resumable, secureClient}
	m.serverCfgs = []conn.Config{{}, resumable, secureServer}

	uses := []func(mark byte){m.useMessages, m.useMessages, m.useMessages, m.useCalls, m.useGRPC, m.useTransfers, m.useReactor}
	const leastRounds, mostRounds = 2, 100
	for round := 0; round < leastRounds || (round < mostRounds && len(m.untried()) > 0); round++ {
		var crowd sync.WaitGroup
		for i := range bed.Scale(6, 1) * len(uses) {
			crowd.Go(func() { uses[i%len(uses)](byte(1 + i)) })
		}
		crowd.Wait()
	}
	untried := m.untried()
	if len(untried) > 0 {
		t.Errorf("these never failed in both ways: %q", untried)
	}
	m.mu.Lock()
	m.stopped = true
	m.mu.Unlock()
	for kind, failures := range m.failures {
		bed.Until(t, "each panic in "+kind+" is logged with its stack", func() bool {
			return m.logs.Count("ERROR", "in "+kind+`"`, "mayFail") >= failures-m.exits[kind]
		})
	}
	exits := 0
	for _, n := range m.exits {
		exits += n
	}
	bed.Until(t, "each exit is logged with its stack", func() bool { return m.logs.Count("ERROR", "runtime.Goexit", "mayFail") >= exits })
	if m.logs.Count(conn.ErrProtocol.Error())+m.logs.Count(conn.ErrTLS.Error()) > 0 {
		t.Error("a connection got a frame that made no sense to it")
	}
}

// wait is bed.Receive for a goroutine other than the test's.
func (m *markTest) wait(what string, done <-chan struct{}) {
	select {
	case <-done:
	case <-bed.Context(m).Done():
		m.Errorf("gave up waiting for %s", what)
	}
}

func (m *markTest) configs() (client, server conn.Config) {
	kind := m.intN(len(m.clientCfgs))
	client, server = m.clientCfgs[kind], m.serverCfgs[kind]
	// Replies then wait for credits, which come with the next request.
	client.MaxWindow = 1
	return client, server
}

// withCallbacks sets those that both ends have.
func (m *markTest) withCallbacks(cfg conn.Config, mark byte, onMessage func(*conn.Conn, []byte)) conn.Config {
	if mark%4 == 0 {
		cfg.MaxBacklog = 16 << 10
	}
	cfg.OnOpen = func(*conn.Conn) { m.mayFail("OnOpen") }
	cfg.OnWritable = func(*conn.Conn) { m.mayFail("OnWritable") }
	cfg.OnClose = func(*conn.Conn, error) { m.mayFail("OnClose") }
	cfg.OnResume = func(*conn.Conn, conn.Break) { m.mayFail("OnResume") }
	cfg.OnMessage = func(c *conn.Conn, message conn.Message) {
		m.check(mark, message.Bytes())
		onMessage(c, message.Bytes())
		m.mayFail("OnMessage")
		// A layer guards its handlers itself, so the connection outlives the abandoned turn.
		(*engine.Engine)(c.Reactor()).Loop().Guard("a handler", func() { m.mayFail("a layer's OnMessage") }, nil)
	}
	return cfg
}

const repliesPerConn = 30

func (m *markTest) useMessages(mark byte) {
	clientCfg, serverCfg := m.configs()
	serverCfg = m.withCallbacks(serverCfg, mark, func(c *conn.Conn, request []byte) { _ = c.Send(request) })
	serverCfg.OnRequest = func(r *conn.Request) {
		m.mayFail("OnRequest")
		_ = r.Accept(nil)
	}
	serverCfg.OnPeerClose = func(c *conn.Conn) {
		_ = c.Close()
		m.mayFail("OnPeerClose")
	}
	ln, err := conn.Listen(m.server, testenv.HostPort(0), serverCfg)
	if err != nil {
		m.Error(err)
		return
	}
	replies, answered := 0, make(chan struct{})
	clientCfg = m.withCallbacks(clientCfg, mark, func(c *conn.Conn, _ []byte) {
		replies++
		if replies < repliesPerConn {
			m.send(c, mark)
		} else if replies == repliesPerConn {
			close(answered)
		}
	})
	clientCfg.NoRetry = true
	clientCfg.OnPeerDrain = func(c *conn.Conn) {
		_ = c.Close()
		m.mayFail("OnPeerDrain")
	}
	c, err := conn.Dial(bed.Context(m), m.client, ln.Addr().String(), clientCfg)
	if err == nil {
		m.sendMarks(c, mark, answered)
	}
	ended := make(chan struct{})
	ln.ShutdownFunc(time.Second, func(error) {
		close(ended)
		m.mayFail("ShutdownFunc")
	})
	m.wait("a listener's shutdown", ended)
	if c != nil {
		c.Abort()
		m.wait("a connection's end", c.Done())
	}
}

func (m *markTest) send(c *conn.Conn, mark byte) {
	request := m.payload(mark)
	if m.intN(4) == 0 {
		_ = c.Post(conn.Op{Kind: conn.OpSend, Header: request, Done: func(error) { m.mayFail("Done") }})
	} else {
		_ = c.Send(request)
	}
}

// sendMarks starts a few exchanges, each of which sends a request for every reply.
func (m *markTest) sendMarks(c *conn.Conn, mark byte, answered <-chan struct{}) {
	if c.Info().Resumable && m.intN(2) == 0 {
		m.breakLink(c)
	}
	for range 2 + m.intN(2) {
		m.send(c, mark)
	}
	select {
	case <-answered:
	case <-c.Done():
	case <-bed.Context(m).Done():
		m.Errorf("connection %d lacks a reply", mark)
	}
	memory := bed.Register(m, m.payload(mark), conn.RemoteRead)
	_ = c.DescribeFunc(memory.All(), func(conn.Descriptor, error) { m.mayFail("DescribeFunc") })
}

func (m *markTest) breakLink(c *conn.Conn) {
	info := c.Info()
	m.provider.Post(func(s *faulttest.Stack) {
		for _, id := range s.IDs() {
			// The kernel gives one port to sockets that have different peers.
			if id.Path().Local == info.Local && id.Path().Remote == info.Remote {
				s.Break(id)
			}
		}
	})
}

func (m *markTest) useCalls(mark byte) {
	methods := map[string]rpc.Handler{}
	for kind, runOn := range map[string]func(func(rpc.Request)) rpc.Handler{"OnLoop": rpc.OnLoop, "OnWorker": rpc.OnWorker, "OnGoroutine": rpc.OnGoroutine} {
		methods[kind] = runOn(func(r rpc.Request) {
			m.check(mark, r.Body())
			m.mayFail(kind)
			_ = r.Reply(r.Body())
		})
	}
	clientCfg, serverCfg := m.configs()
	server, err := rpc.Listen(m.server, testenv.HostPort(0), rpc.ServerConfig{Conn: serverCfg, Methods: methods})
	if err != nil {
		m.Error(err)
		return
	}
	defer server.Close()
	client, err := rpc.Dial(bed.Context(m), m.client, server.Addr().String(), rpc.ClientConfig{Conn: clientCfg})
	if err != nil {
		m.Error(err)
		return
	}
	defer client.Close()
	var calls sync.WaitGroup
	for _, method := range slices.Repeat(slices.Sorted(maps.Keys(methods)), 10) {
		calls.Add(1)
		err = client.Go(bed.Context(m), rpc.Call{Method: method, Body: m.payload(mark)}, func(reply rpc.Reply, err error) {
			defer calls.Done()
			if err != nil && !errors.Is(err, rpc.ErrHandlerPanic) {
				m.Errorf("a call of connection %d: %v", mark, err)
			}
			m.check(mark, reply.Body)
			m.mayFail("Go")
		})
		if err != nil {
			m.Error(err)
			calls.Done()
		}
	}
	calls.Wait()
}

func (m *markTest) useGRPC(mark byte) {
	clientCfg, serverCfg := m.configs()
	intercept := func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		m.mayFail("a gRPC handler")
		return handle(ctx, request)
	}
	server := rdmagrpc.NewServer(rdmagrpc.ServerConfig{Conn: serverCfg, UnaryInterceptors: []grpc.UnaryServerInterceptor{intercept}})
	roundtrip.RegisterGRPC(server)
	defer server.Stop()
	err := server.Listen(m.server, testenv.HostPort(0))
	if err != nil {
		m.Error(err)
		return
	}
	client, err := rdmagrpc.Dial(bed.Context(m), m.client, server.Addr().String(), rdmagrpc.ClientConfig{Conn: clientCfg})
	if err != nil {
		m.Error(err)
		return
	}
	defer client.Close()
	for range 5 {
		reply, _ := roundtrip.GRPC(bed.Context(m), client, m.payload(mark))
		m.check(mark, reply)
	}
}

func (m *markTest) useTransfers(mark byte) {
	server, err := transfer.Listen(m.server, []string{testenv.HostPort(0)}, transfer.ServerConfig{OnNotice: func(_ transfer.Peer, notice []byte) {
		m.check(mark, notice)
		m.mayFail("OnNotice")
	}})
	if err != nil {
		m.Error(err)
		return
	}
	defer server.Close()
	published := m.payload(mark)
	_, err = server.Publish("marks", published, transfer.RegionConfig{Access: conn.RemoteRead})
	client, dialErr := transfer.Dial(bed.Context(m), m.client, []string{server.Addrs()[0].String()}, transfer.ClientConfig{})
	if err != nil || dialErr != nil {
		m.Error(err, dialErr)
		return
	}
	defer client.Close()
	remote, err := client.Open(bed.Context(m), "marks")
	if err != nil {
		m.Error(err)
		return
	}
	local := bed.Register(m, make([]byte, len(published)), conn.LocalWrite)
	err = remote.Read(bed.Context(m), transfer.Batch{Local: local, Ranges: []transfer.Range{{Length: len(published)}}, Notice: []byte{mark}}).Wait()
	if err == nil {
		m.check(mark, local.Bytes())
	}
}

// useReactor runs the callbacks that belong to no open connection.
func (m *markTest) useReactor(byte) {
	_ = m.server.Post(func() { m.mayFail("Post") })
	_, _ = m.server.AfterFunc(0, func() { m.mayFail("AfterFunc") })
	listeners := make(chan *conn.Listener, 1)
	err := conn.ListenFunc(m.server, testenv.HostPort(0), conn.Config{}, func(ln *conn.Listener, _ error) {
		listeners <- ln
		m.mayFail("ListenFunc")
	})
	if err != nil {
		m.Error(err)
		return
	}
	ln := <-listeners
	defer ln.Close()
	ln.Pause()
	c, err := conn.Start(bed.Context(m), m.client, ln.Addr().String(), conn.Config{
		OnDialError: func(*conn.Conn, *conn.DialError) { m.mayFail("OnDialError") },
		Backoff: func() backoff.BackOff {
			m.mayFail("Backoff")
			return &backoff.StopBackOff{}
		},
	})
	if err != nil {
		m.Error(err)
		return
	}
	m.wait("a dial's failure", c.Done())
}
