//go:build linux

package rpc_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

func (b *bed) balancer(t *testing.T, addrs string, ready int, cfg rpc.BalancerConfig) *rpc.Balancer {
	t.Helper()
	balancer, err := rpc.NewBalancer(b.clientSide, addrs, cfg)
	testbed.Must(t, err)
	t.Cleanup(func() {
		_ = balancer.Close()
		testbed.Receive(t, balancer.Done())
	})
	testbed.Until(t, "the servers are ready", func() bool { return len(balancer.Ready()) >= ready })
	return balancer
}

func balanced(ctx context.Context, b *rpc.Balancer, call rpc.Call) <-chan result {
	out := make(chan result, 1)
	go func() {
		reply, err := b.Do(ctx, call)
		out <- result{reply, err}
	}()
	return out
}

func TestBalancerRepeatsOnlyWhatCannotHaveRun(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	// Each server takes one call, and refuses the next.
	taken := make(chan rpc.Request, 2)
	cfg := rpc.ServerConfig{Workers: 1, MaxQueue: -1, Fallback: rpc.OnWorker(func(r rpc.Request) {
		taken <- r
		<-r.Context().Done()
	})}
	first, second := listen(t, b.serverSide, testenv.HostPort(0), cfg), listen(t, b.serverSide, testenv.HostPort(0), cfg)
	start(testbed.Context(t), dial(t, b.clientSide, first, rpc.ClientConfig{}), rpc.Call{Method: "work"})
	testbed.Receive(t, taken)
	balancer := b.balancer(t, first.Addr().String()+", "+second.Addr().String(), 2, rpc.BalancerConfig{})
	var last <-chan result
	for range 4 {
		last = balanced(testbed.Context(t), balancer, rpc.Call{Method: "work"})
		select {
		case got := <-last:
			// The second server's worker has yet to return from the call before.
			expectFailure(t, got.err, rpc.ErrOverloaded, didNotRun)
		case r := <-taken:
			testbed.Must(t, r.Reply(nil))
			expectReply(t, last, nil)
		}
	}
	testbed.Until(t, "the second server takes a call", func() bool {
		last = balanced(testbed.Context(t), balancer, rpc.Call{Method: "work"})
		select {
		case <-last:
			return false
		case <-taken:
			return true
		}
	})
	tried := 0
	_, err := balancer.Do(testbed.Context(t), rpc.Call{Method: "work", Prepare: func(*conn.Conn) (rpc.Metadata, error) {
		tried++
		return nil, nil
	}})
	expectFailure(t, err, rpc.ErrOverloaded, didNotRun)
	testbed.Must(t, second.Close())
	expectFailure(t, testbed.Receive(t, last).err, conn.ErrPeerDisconnected, mayHaveRun)
	if tried != 2 {
		t.Errorf("a refused call was tried on %d of 2 servers", tried)
	}
}

// fleet is servers that count their calls, and fail them while they are sick.
type fleet struct {
	servers []*rpc.Server
	calls   []atomic.Int64
	sick    []atomic.Bool
	addrs   string
}

func (b *bed) fleet(t *testing.T, size int) *fleet {
	f := &fleet{calls: make([]atomic.Int64, size), sick: make([]atomic.Bool, size)}
	var addrs []string
	for i := range size {
		s := listen(t, b.serverSide, testenv.HostPort(0), rpc.ServerConfig{Fallback: rpc.OnLoop(func(r rpc.Request) {
			f.calls[i].Add(1)
			if f.sick[i].Load() {
				_ = r.Fail(errors.New("sick"))
			} else {
				// A healthy call takes longer than a failure.
				go func() { _ = r.Reply(nil) }()
			}
		})})
		f.servers, addrs = append(f.servers, s), append(addrs, s.Addr().String())
	}
	f.addrs = strings.Join(addrs, ",")
	return f
}

// shares makes calls, and returns how many each server got.
func (f *fleet) shares(t *testing.T, b *rpc.Balancer, callers, each int) (shares []int64) {
	var all sync.WaitGroup
	for range callers {
		all.Go(func() {
			for range each {
				_, _ = b.Call(t.Context(), "count", nil)
			}
		})
	}
	all.Wait()
	for i := range f.calls {
		shares = append(shares, f.calls[i].Swap(0))
	}
	return shares
}

func TestBalancerAvoidsAServerThatFails(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	f := b.fleet(t, 3)
	balancer := b.balancer(t, f.addrs, 3, rpc.BalancerConfig{})
	f.sick[0].Store(true)
	shares := f.shares(t, balancer, 10, 100)
	if shares[0] > 100 {
		t.Errorf("the first server fails every call, and the shares are %d", shares)
	}
	f.sick[0].Store(false)
	testbed.Until(t, "it has its share again", func() bool { return f.shares(t, balancer, 1, 30)[0] >= 10 })
}

func TestBalancerSharesEvenlyAmongTheServersThatAreLeft(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	f := b.fleet(t, 6)
	balancer := b.balancer(t, f.addrs, 6, rpc.BalancerConfig{})
	for _, s := range f.servers[:3] {
		testbed.Must(t, s.Shutdown(testbed.Context(t)))
	}
	shares := f.shares(t, balancer, 1, 90)
	if !slices.Equal(shares, []int64{0, 0, 0, 30, 30, 30}) {
		t.Errorf("the shares are %d", shares)
	}
}

func TestAFirstCallFindsAServerThatStartedLate(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	var open atomic.Bool
	refused := make(chan struct{}, 64)
	b.listen(t, testenv.HostPort(0), rpc.ServerConfig{Conn: conn.Config{OnRequest: func(r *conn.Request) {
		if open.Load() {
			_ = r.Accept(nil)
			return
		}
		_ = r.RejectForNow("warming up")
		refused <- struct{}{}
	}}})
	balancer := b.balancer(t, b.server.Addr().String(), 0, rpc.BalancerConfig{})
	testbed.Receive(t, refused)
	testbed.Receive(t, refused)
	open.Store(true)
	_, err := balancer.Call(testbed.Context(t), "echo", nil)
	testbed.Must(t, err)
}

// countingContext counts how often its owner looks at it.
type countingContext struct {
	context.Context
	looks *atomic.Int64
}

func (c countingContext) Err() error {
	c.looks.Add(1)
	return c.Context.Err()
}

func TestWaitingCallsAreWokenOnlyByAServer(t *testing.T) {
	const calls, attempts = 200, 20
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	var refused, looks atomic.Int64
	b.listen(t, testenv.HostPort(0), rpc.ServerConfig{Conn: conn.Config{OnRequest: func(r *conn.Request) {
		switch {
		case looks.Load() < calls || refused.Add(1) < attempts:
			_ = r.RejectForNow("warming up")
		case looks.Load() == calls:
			_ = r.Accept(nil)
		default:
			_ = r.Reject("the waiting calls have been woken")
		}
	}}})
	quick := conn.Config{Backoff: func() backoff.BackOff { return backoff.NewConstantBackOff(2 * time.Millisecond) }}
	balancer := b.balancer(t, b.server.Addr().String(), 0, rpc.BalancerConfig{Client: rpc.ClientConfig{Conn: quick}})
	var all []<-chan result
	for range calls {
		all = append(all, balanced(countingContext{testbed.Context(t), &looks}, balancer, rpc.Call{Method: "echo", WaitForReady: true}))
	}
	for _, pending := range all {
		expectReply(t, pending, nil)
	}
}

func TestBalancerWithoutAServer(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	refusing := listen(t, b.serverSide, testenv.HostPort(0), rpc.ServerConfig{Conn: conn.Config{OnRequest: func(r *conn.Request) { _ = r.Reject("go away") }}})
	balancer := b.balancer(t, refusing.Addr().String(), 0, rpc.BalancerConfig{})
	refusal := balancer.WaitReady(testbed.Context(t))
	rejected, _ := errors.AsType[*conn.RejectedError](refusal)
	expectError(t, refusal, rpc.ErrNotReady, "go away")
	expectError(t, refusal, rejected)

	vacant := testbed.VacantAddr(t, b.serverSide)
	testbed.Must(t, balancer.Update(vacant))
	_, err := balancer.Call(testbed.Context(t), "echo", nil)
	expectFailure(t, err, rpc.ErrNotReady, didNotRun, vacant, "the last attempt failed")
	expectError(t, balancer.Update("7471"), conn.ErrAddress)

	patient := balanced(testbed.Context(t), balancer, rpc.Call{Method: "echo", WaitForReady: true})
	testbed.Must(t, balancer.Update(b.server.Addr().String()))
	expectReply(t, patient, nil)

	testbed.Must(t, balancer.Update(vacant))
	patient = balanced(testbed.Context(t), balancer, rpc.Call{Method: "echo", WaitForReady: true})
	testbed.Must(t, balancer.Close())
	expectFailure(t, testbed.Receive(t, patient).err, conn.ErrClosed, didNotRun)
}
