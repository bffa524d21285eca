//go:build rdmavm && ibverbs

package ibv_test

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
)

func described(t *testing.T) verbs.DeviceInfo {
	t.Helper()
	infos, err := ibv.Devices()
	i := slices.IndexFunc(infos, func(d verbs.DeviceInfo) bool { return d.Name == testenv.Device() })
	if err != nil || i < 0 {
		t.Fatalf("Devices() = %+v, %v", infos, err)
	}
	return infos[i]
}

func TestDevicesAreDescribedTruly(t *testing.T) {
	info := described(t)
	transport, can := verbs.IWARP, verbs.Capabilities{SRQ: true, PolledProgress: true, DiallerSendsFirst: true, FailsEmptyReads: true}
	if !testenv.OnSIW() {
		transport, can = verbs.RoCE, verbs.Capabilities{
			SRQ: true, Windows: true, SendInvalidate: true, Immediate: true, Atomics: true, SolicitedArming: true,
			Datagrams: true, Multicast: true, RNRRetry: true, LastWQE: true, PolledProgress: true, UncheckedWindowBounds: true,
		}
	}
	port := info.Ports[0]
	if info.Transport != transport || info.Capabilities != can || !port.Active || port.MTU != 1024 ||
		port.Interface != testenv.Netdev() || !slices.Contains(port.Addrs, testenv.Addr()) {
		t.Fatalf("got %+v", info)
	}
}

func TestRemovalReachesEveryStackAndTheDeviceReturns(t *testing.T) {
	busy, idle := newNode(t), newNode(t)
	client, _ := pair(busy, busy)
	old, _ := idle.domain()
	wait := testenv.RemoveDevice(t)

	busy.next(client.id, verbs.EventDeviceRemoval)
	busy.deviceEvent(verbs.DeviceRemoved)
	busy.closeOwned()
	e := idle.deviceEvent(verbs.DeviceRemoved)
	if e.Device != old {
		t.Fatalf("the event names %v", e.Device)
	}
	idle.closeOwned()
	wait()
	_, err := tryResult(idle, old.AllocPD)
	if !errors.Is(err, syscall.ENODEV) {
		t.Fatalf("AllocPD on the removed device: %v", err)
	}

	testenv.AddDevice(t)
	_, server := pair(busy, idle)
	if read(idle, server.id.Path).Device == old {
		t.Fatal("the new device equals the old one")
	}
	for _, n := range []*node{busy, idle} {
		if read(n, func() bool {
			return slices.ContainsFunc(n.deviceEvents, func(e verbs.DeviceEvent) bool { return e.Kind == verbs.DeviceRemoved })
		}) {
			t.Fatal("DeviceRemoved came twice")
		}
	}
}

func TestRemovalEndsWhenOnlyAClosedStackHadUsedTheDevice(t *testing.T) {
	user := newNode(t)
	user.domain()
	user.close()
	newNode(t)
	testenv.RemoveDevice(t)()
}

func TestWildcardListenerServesADeviceThatReturns(t *testing.T) {
	n := newNode(t)
	listener, local := n.listen(netip.AddrPortFrom(netip.IPv4Unspecified(), 0))
	testenv.RemoveDevice(t)()
	testenv.AddDevice(t)
	connect(newNode(t), n, listener, netip.AddrPortFrom(testenv.Addr(), local.Port()))
}

func TestQueueEventsReachTheirOwnerAfterAnotherStackCloses(t *testing.T) {
	testenv.CheckLeaks(t)
	first, others := newNode(t), []*node{newNode(t), newNode(t)}
	first.domain()
	queues := map[*node]verbs.SRQ{}
	for _, n := range others {
		device, pd := n.domain()
		srq := getResult(n, func(result func(verbs.SRQ, error)) { pd.CreateSRQ(verbs.SRQConfig{Depth: 4}, result) })
		n.own(srq.Close)
		cq := getResult(n, func(result func(verbs.CQ, error)) { device.CreateCQ(verbs.CQConfig{Depth: 16}, result) })
		n.own(cq.Close)
		get(n, func() (int, error) { return srq.PostReceive(make([]verbs.ReceiveRequest, 2)) })
		n.do(func() error { return srq.SetLimit(2) })
		queues[n] = srq

		first.close()
		listener, dst := n.listen(here())
		client := n.dial(dst)
		id := n.next(listener, verbs.EventConnectRequest).ID
		getResult(n, func(result func(verbs.QP, error)) {
			id.CreateQP(pd, verbs.QPConfig{SendCQ: cq, ReceiveCQ: cq, SRQ: srq}, result)
		})
		n.do(func() error { return id.Accept(terms) })
		n.next(client.id, verbs.EventEstablished)
		client.send(verbs.SendRequest{})
	}
	for n, srq := range queues {
		e := n.deviceEvent(verbs.SRQLimit)
		if e.SRQ != srq {
			t.Fatalf("the event names %v, not the stack's own SRQ", e.SRQ)
		}
	}
}

// renew replaces a Soft-RoCE device whose port has been down. That can leave its
// management QP failed for good, and then no program can connect on it.
func (n *node) renew(netdev string) {
	device := map[string]string{"roce0": "rxe0", "spare0": "rxe1"}[netdev]
	if device != "" {
		n.closeOwned()
		run(n.T, "rdma link delete "+device)
		run(n.T, "rdma link add "+device+" type rxe netdev "+netdev)
	}
}

// setLink keeps the IPv6 address, which Linux would drop with the link.
func setLink(t *testing.T, netdev, state string) {
	run(t, "busybox sysctl -w net.ipv6.conf."+netdev+".keep_addr_on_down=1")
	run(t, "ip link set "+netdev+" "+state)
}

func TestPortEventsReachEveryStack(t *testing.T) {
	nodes := []*node{newNode(t), newNode(t)}
	for _, n := range nodes {
		n.domain()
	}
	t.Cleanup(func() { setLink(t, testenv.Netdev(), "up") })
	for _, step := range []struct {
		state string
		kind  verbs.DeviceEventKind
	}{{"down", verbs.PortDown}, {"up", verbs.PortUp}} {
		setLink(t, testenv.Netdev(), step.state)
		for _, n := range nodes {
			e := n.deviceEvent(step.kind)
			if e.Port != 1 {
				t.Fatalf("got %+v", e)
			}
		}
	}
	nodes[1].closeOwned()
	nodes[0].renew(testenv.Netdev())
	pair(nodes[0], nodes[1])
}

func TestOpenSaysThatEveryPortIsDown(t *testing.T) {
	n := newNode(t)
	for _, netdev := range []string{"roce0", "iw0", "spare0"} {
		setLink(t, netdev, "down")
		t.Cleanup(func() {
			setLink(t, netdev, "up")
			n.renew(netdev)
		})
	}
	_, err := try(n, func() (verbs.Stack, error) { return ibv.Provider{}.Open(n.loop, n) })
	if err == nil || errors.Is(err, verbs.ErrNoDevice) || !strings.Contains(err.Error(), "port is down") {
		t.Fatalf("Open: %v", err)
	}
	if described(t).Ports[0].Active {
		t.Fatal("the port is listed as active")
	}
}

func TestOpenSaysThatTheDeviceNodesAreMissing(t *testing.T) {
	n := newNode(t)
	run(t, "mv /dev/infiniband /dev/hidden")
	defer run(t, "mv /dev/hidden /dev/infiniband")
	_, err := try(n, func() (verbs.Stack, error) { return ibv.Provider{}.Open(n.loop, n) })
	if err == nil || errors.Is(err, verbs.ErrNoDevice) || !strings.Contains(err.Error(), "/dev/infiniband") {
		t.Fatalf("Open: %v", err)
	}
}
