//go:build linux && rdmavm

package network

import (
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

// Soft-RoCE stays in the first network namespace and skips the queue on its way to
// itself, so the link is a veth pair with a device at each end.
func TestKernelTransferOutlastsTheTimeouts(t *testing.T) {
	if !testenv.InGuest() {
		t.Fatal("this test adds devices, so it runs only in the guest: use tests/vm/run")
	}
	if testenv.OnSIW() {
		t.Skip("the test makes Soft-RoCE devices of its own, and runs once")
	}
	const (
		near, far = "192.168.79.1", "192.168.79.2"
		// At 2 Mbit/s, the size takes twice the timeout.
		size, timeout = 2 << 20, 4 * time.Second
	)
	shell := func(script string) { process.New(t, "bash", "-ec", script).Start().Succeeds() }
	shell(`ip link add name slow0 type veth peer name slow1
		ip address add ` + near + `/24 dev slow0
		ip address add ` + far + `/24 dev slow1
		for end in slow0 slow1; do
			echo 1 >/proc/sys/net/ipv4/conf/$end/accept_local
			ip link set $end up
			tc qdisc add dev $end root netem rate 2mbit
			rdma link add rxe_$end type rxe netdev $end
		done`)
	client, server := bed.Reactor(t, reactor.Config{}), bed.Reactor(t, reactor.Config{})
	// The devices go first, because only a running reactor lets go of them.
	defer shell("rdma link delete rxe_slow0; rdma link delete rxe_slow1; ip link delete slow0")

	for _, tr := range []transfer{write, read} {
		t.Run(tr.name, func(t *testing.T) {
			dialling, listening := tr.config(timeout), tr.config(timeout)
			dialling.Source = near
			p := &bed.Pair{Client: bed.End{Recorder: bed.Record(&dialling)}, Server: bed.End{Recorder: bed.Record(&listening)}}
			ln, err := conn.Listen(server, far+":0", listening)
			bed.Must(t, err)
			defer ln.Close()
			p.Client.Conn, p.Server.Conn = bed.Dial(t, client, ln, dialling), bed.Receive(t, p.Server.Opened)

			start := time.Now()
			complete(t, p, tr.start(t, p.Client, p.Server, bed.Payload(1, size)))
			took := time.Since(start)
			if took < timeout {
				t.Errorf("the transfer took %v, so it did not cross the slow link", took)
			}
			p.Finish(t)
		})
	}
}
