//go:build linux

package rpc_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func TestWorkersAreBounded(t *testing.T) {
	started, proceed := make(chan string, 8), make(chan struct{})
	b := newBed(t, rpc.ServerConfig{Workers: 2, MaxQueue: 2, Methods: map[string]rpc.Handler{
		"block": rpc.OnWorker(func(r rpc.Request) {
			started <- string(r.Body())
			select {
			case <-proceed:
				echo(r)
			case <-r.Context().Done():
			}
		}),
	}}, rpc.ClientConfig{})
	ctx := testbed.Context(t)
	impatient, cancel := context.WithCancel(ctx)
	block := func(ctx context.Context, body string) <-chan result {
		return start(ctx, b.client, rpc.Call{Method: "block", Body: []byte(body)})
	}
	one, two, withdrawn, four := block(ctx, "1"), block(ctx, "2"), block(impatient, "3"), block(ctx, "4")
	expectFailure(t, testbed.Receive(t, block(ctx, "5")).err, rpc.ErrOverloaded, didNotRun, "worker")
	testbed.Receive(t, started)
	testbed.Receive(t, started)
	cancel()
	expectError(t, testbed.Receive(t, withdrawn).err, context.Canceled)
	works(t, b.client)
	if len(started) > 0 {
		t.Fatal("a third handler runs")
	}

	close(proceed)
	expectReply(t, one, []byte("1"))
	expectReply(t, two, []byte("2"))
	expectReply(t, four, []byte("4"))
	testbed.Must(t, b.server.Shutdown(ctx))
	last := <-started
	if last != "4" || len(started) > 0 {
		t.Fatal("a call ran although it was cancelled in the queue")
	}
}

func TestCallsBeyondTheLimitWaitTheirTurn(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{MaxCalls: 2}, rpc.ClientConfig{})
	ctx := testbed.Context(t)
	var all []<-chan result
	for i := range 6 {
		all = append(all, start(ctx, b.client, rpc.Call{Method: "hold", Metadata: rpc.Metadata{"n": {fmt.Sprint(i)}}}))
	}
	impatient, cancel := context.WithCancel(ctx)
	withdrawn := start(impatient, b.client, rpc.Call{Method: "hold"})
	cancel()
	expectFailure(t, testbed.Receive(t, withdrawn).err, context.Canceled, didNotRun)
	for i, pending := range all {
		r := testbed.Receive(t, b.held)
		if r.Metadata()["n"][0] != fmt.Sprint(i) || len(b.held) > 1 {
			t.Fatalf("call %v came in place %d, beside %d others", r.Metadata(), i, len(b.held))
		}
		testbed.Must(t, r.Reply(nil))
		expectReply(t, pending, nil)
	}

	modest := dial(t, b.clientSide, b.server, rpc.ClientConfig{MaxCalls: 1})
	start(ctx, modest, rpc.Call{Method: "hold"})
	expectFailure(t, testbed.Receive(t, start(ctx, modest, rpc.Call{Method: "echo"})).err, rpc.ErrOverloaded, didNotRun, "the client has 1")
	waiting := doAside(ctx, modest, rpc.Call{Method: "echo"})
	testbed.Must(t, testbed.Receive(t, b.held).Reply(nil))
	expectReply(t, waiting, nil)

	mock := b.mockClient(t, greeting)
	for id := range uint64(3) {
		testbed.Must(t, mock.Send(callFrame(id, "hold")))
	}
	mock.Expect(t, append(unhex(t, "04 82 0000000000000002 00000000"), "this connection has 2 such calls unanswered"...))
}

// A server with little memory takes its large requests one by one, and fails none.
func TestLargeRequestsWaitForMemory(t *testing.T) {
	const size = 1 << 20
	b := newBed(t, rpc.ServerConfig{MaxRequestSize: size, MaxHeld: 64 * size, Fallback: rpc.OnGoroutine(func(r rpc.Request) {
		_ = r.Reply(r.Body()[size-8:])
	})}, rpc.ClientConfig{})
	body := testbed.Payload(1, size)
	var all []<-chan result
	for range testbed.Scale(200, 20) {
		all = append(all, doAside(testbed.Context(t), b.client, rpc.Call{Method: "take", Body: body}))
	}
	for _, pending := range all {
		expectReply(t, pending, body[size-8:])
	}
}

func TestASmallCallPassesALargeOne(t *testing.T) {
	size := testbed.Scale(70<<20, 4<<20)
	large, replied := bytes.Repeat(testbed.Payload(1, 1<<20), size>>20), make(chan struct{})
	b := newBed(t, rpc.ServerConfig{MaxRequestSize: size, Fallback: rpc.OnGoroutine(func(r rpc.Request) {
		close(replied)
		_ = r.ReplyWait(r.Body())
	})}, rpc.ClientConfig{MaxReplySize: size})
	link := works(t, b.client).Conn
	pending := start(testbed.Context(t), b.client, rpc.Call{Method: "large", Body: large})
	// Each callback runs on the loop, and so sees how much had moved when its call was answered.
	passes := func(moved func(conn.Stats) uint64) {
		t.Helper()
		seen := make(chan uint64, 1)
		testbed.Must(t, b.client.Go(testbed.Context(t), rpc.Call{Method: "echo"}, func(rpc.Reply, error) { seen <- moved(link.Stats()) }))
		if testbed.Receive(t, seen) >= uint64(size) {
			t.Error("the small call waited for all of the large one")
		}
	}
	passes(func(s conn.Stats) uint64 { return s.BytesSent })
	testbed.Receive(t, replied)
	passes(func(s conn.Stats) uint64 { return s.BytesReceived })
	expectReply(t, pending, large)
}

func TestFullBacklogsLoseNothing(t *testing.T) {
	tight := conn.Config{MaxBacklog: 1, MaxWindow: 4}
	b := newBed(t, rpc.ServerConfig{Conn: tight}, rpc.ClientConfig{Conn: tight})
	const calls, size = 100, 6000
	var (
		results  []<-chan result
		requests []rpc.Request
	)
	for i := range calls {
		results = append(results, start(testbed.Context(t), b.client, rpc.Call{Method: "hold", Body: testbed.Payload(i, size), Metadata: rpc.Metadata{"n": {string(rune(i))}}}))
	}
	requests = make([]rpc.Request, calls)
	for range calls {
		r := testbed.Receive(t, b.held)
		requests[r.Metadata()["n"][0][0]] = r
	}
	// In one task, so that the loop sends nothing meanwhile.
	testbed.Must(t, b.serverSide.Post(func() {
		for i, r := range requests {
			err := r.Reply(testbed.Payload(i, size))
			if err != nil {
				t.Error(err)
			}
		}
	}))
	for i, pending := range results {
		expectReply(t, pending, testbed.Payload(i, size))
	}
}

// Whichever of the answer and the cancellation wins, no caller gets another's reply.
func TestCancellationsRaceWithAnswers(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{Methods: map[string]rpc.Handler{
		"work": rpc.OnWorker(func(r rpc.Request) {
			_ = r.Context()
			echo(r)
		}),
	}, MaxQueue: 4096}, rpc.ClientConfig{Conn: conn.Config{MaxBacklog: 2000}})
	var all sync.WaitGroup
	for caller := range 8 {
		all.Go(func() {
			random := rand.New(rand.NewPCG(uint64(caller), 0))
			for i := range testbed.Scale(300, 30) {
				ctx, cancel := context.WithTimeout(context.Background(), time.Duration(random.IntN(testbed.Scale(500, 20_000)))*time.Microsecond)
				call := rpc.Call{Method: []string{"echo", "work"}[random.IntN(2)], Body: testbed.Payload(caller<<12|i, random.IntN(1000))}
				got := <-forms[[]string{"Do", "Go"}[i%2]](ctx, b.client, call)
				cancel()
				if !errors.Is(got.err, context.DeadlineExceeded) && (got.err != nil || !bytes.Equal(got.Body, call.Body)) {
					t.Errorf("sent %.8x, got %.8x, %v", call.Body, got.Body, got.err)
				}
			}
		})
	}
	all.Wait()
	works(t, b.client)
	// This ends only if neither side still counts a call.
	testbed.Must(t, b.server.Shutdown(testbed.Context(t)))
}

func TestEachReactorCarriesTraffic(t *testing.T) {
	testenv.CheckLeaks(t)
	var spread []*reactor.Reactor
	for range 3 {
		spread = append(spread, testbed.Reactor(t, reactor.Config{}))
	}
	var (
		mu     sync.Mutex
		served = make(map[*reactor.Reactor]int)
	)
	count := func(r rpc.Request) {
		mu.Lock()
		served[r.Conn().Reactor()]++
		mu.Unlock()
		echo(r)
	}
	server := listen(t, spread[0], testenv.HostPort(0), rpc.ServerConfig{
		Conn: conn.Config{Spread: spread}, Methods: map[string]rpc.Handler{"0": rpc.OnLoop(count), "1": rpc.OnWorker(count)},
	})
	clientSide, ctx := testbed.Reactor(t, reactor.Config{}), testbed.Context(t)
	const calls = 40
	var all sync.WaitGroup
	for range 2 * len(spread) {
		client := dial(t, clientSide, server, rpc.ClientConfig{})
		all.Go(func() {
			for i := range byte(calls) {
				reply, err := client.Call(ctx, string('0'+i%2), []byte{i})
				if err != nil || reply[0] != i {
					t.Errorf("call %d gave %v, %v", i, reply, err)
				}
			}
		})
	}
	all.Wait()
	testbed.Must(t, server.Shutdown(ctx))
	for i, r := range spread {
		if served[r] != 2*calls {
			t.Errorf("reactor %d served %d calls, not %d", i, served[r], 2*calls)
		}
	}
	testbed.Idle(t, spread...)
}
