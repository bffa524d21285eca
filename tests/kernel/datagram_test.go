//go:build linux && rdmavm

package kernel

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/datagram"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

func TestTwoDatagramEndpointsOnAnyPreferRDMA(t *testing.T) {
	onceInGuest(t)
	senders := make(chan datagram.Peer, 1)
	open := func(r *reactor.Reactor) *datagram.Endpoint {
		e, err := datagram.Open(bed.Context(t), r, onRoCE+":0", datagram.Config{
			OnMessage: func(_ *datagram.Endpoint, m datagram.Message) { senders <- m.From() },
		})
		bed.Must(t, err)
		return e
	}
	// The embedded provider's QPs are not the kernel's.
	byRDMA := func(p datagram.Peer) bool {
		listed := process.New(t, "rdma", "resource", "show", "qp", "link", "rxe0/1", "type", "UD").Start().Succeeds()
		return strings.Contains(listed, fmt.Sprintf(" lqpn %d ", p.QP()))
	}
	client, serverSide := open(onAny(t)), onAny(t)
	var server *datagram.Endpoint
	var peer datagram.Peer
	// An emulated machine can miss RDMA's head start, and each port is a place that nothing is remembered of.
	bed.Until(t, "RDMA answers within its head start", func() bool {
		server = open(serverSide)
		began := time.Now()
		var err error
		peer, err = client.Resolve(bed.Context(t), server.Addr().String())
		took := time.Since(began)
		bed.Must(t, err)
		won := byRDMA(peer)
		if !won && took < attemptDelay {
			t.Fatalf("the embedded provider won after only %v", took)
		}
		return won
	})

	bed.Must(t, client.Send(peer, []byte("question")))
	sender := bed.Receive(t, senders)
	if !byRDMA(sender) {
		t.Errorf("the question came from %v, which is not on the device", sender)
	}
	bed.Must(t, server.Send(sender, []byte("answer")))
	got := bed.Receive(t, senders)
	if got != peer {
		t.Errorf("the answer came from %v, not %v", got, peer)
	}
}

func TestAGroupOnAnyIsOnRDMA(t *testing.T) {
	onceInGuest(t)
	group, heard := netip.MustParseAddr("239.74.71.9"), make(chan string, 16)
	join := func(r *reactor.Reactor) (*datagram.Endpoint, datagram.Peer) {
		e, err := datagram.Open(bed.Context(t), r, onRoCE+":0", datagram.Config{
			OnMessage: func(_ *datagram.Endpoint, m datagram.Message) { heard <- r.Provider() + " got " + string(m.Bytes()) },
		})
		bed.Must(t, err)
		peer, err := e.Join(bed.Context(t), group)
		bed.Must(t, err)
		return e, peer
	}
	both, toGroup := join(onAny(t))
	kernel, fromKernel := join(bed.Reactor(t, reactor.Config{}))
	bed.Must(t, errors.Join(both.Send(toGroup, []byte("one")), kernel.Send(fromKernel, []byte("two"))))
	for missing := map[string]bool{"ibv got one": true, "any got two": true}; len(missing) > 0; {
		delete(missing, bed.Receive(t, heard))
	}
	bed.Must(t, both.Leave(group))
	err := both.Send(toGroup, nil)
	if !errors.Is(err, datagram.ErrNotJoined) {
		t.Errorf("after Leave, Send gives %v", err)
	}
}

func TestAnEndpointWhoseUDPPortIsTakenOpensOnRDMA(t *testing.T) {
	onceInGuest(t)
	taken, err := net.ListenPacket("udp", onRoCE+":0")
	bed.Must(t, err)
	defer taken.Close()
	r, addr := onAny(t), taken.LocalAddr().String()
	_, err = datagram.Open(bed.Context(t), r, addr, datagram.Config{})
	bed.Must(t, err)
	client, err := datagram.Open(bed.Context(t), bed.Reactor(t, reactor.Config{}), onRoCE+":0", datagram.Config{})
	bed.Must(t, err)
	_, err = client.Resolve(bed.Context(t), addr)
	bed.Must(t, err)
	_, err = datagram.Open(bed.Context(t), r, addr, datagram.Config{})
	if !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("with both ports taken: %v", err)
	}
}
