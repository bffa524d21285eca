//go:build linux

package rpc_test

import (
	"context"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

func (b *bed) balancer(t *testing.T, addrs string, ready int) *rpc.Balancer {
	t.Helper()
	balancer, err := rpc.NewBalancer(b.clientSide, addrs, rpc.BalancerConfig{})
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
	b := newBed(t, rpc.ServerConfig{MaxCalls: 1}, rpc.ClientConfig{})
	small := b.server
	b.listen(t, testenv.HostPort(0), rpc.ServerConfig{MaxCalls: 3})
	balancer := b.balancer(t, small.Addr().String()+", "+b.server.Addr().String(), 2)

	// The fourth call goes to the small server first, which has the least load.
	pending := map[uint16][]<-chan result{}
	var last rpc.Request
	for range 4 {
		call := balanced(testbed.Context(t), balancer, rpc.Call{Method: "hold"})
		last = testbed.Receive(t, b.held)
		port := last.Conn().Info().Local.Port()
		pending[port] = append(pending[port], call)
	}
	_, err := balancer.Call(testbed.Context(t), "hold", nil)
	expectFailure(t, err, rpc.ErrOverloaded, didNotRun)

	testbed.Must(t, last.Reply(nil))
	expectReply(t, pending[b.server.Addr().Port()][2], nil)
	testbed.Must(t, small.Close())
	expectFailure(t, testbed.Receive(t, pending[small.Addr().Port()][0]).err, conn.ErrPeerDisconnected, mayHaveRun)
	if _, err := balancer.Call(testbed.Context(t), "echo", nil); err != nil || len(b.held) > 0 {
		t.Errorf("got %v, and %d calls were repeated", err, len(b.held))
	}
}

func TestBalancerWithoutAServer(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	refusing := listen(t, b.serverSide, testenv.HostPort(0), rpc.ServerConfig{Conn: conn.Config{OnRequest: func(r *conn.Request) { _ = r.Reject("go away") }}})
	balancer := b.balancer(t, refusing.Addr().String(), 0)
	expectError(t, balancer.WaitReady(testbed.Context(t)), rpc.ErrNotReady, "go away")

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
