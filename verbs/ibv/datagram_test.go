//go:build rdmavm && ibverbs

package ibv_test

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"os/exec"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// start runs a stock program, and returns a function that waits for its success.
func start(t *testing.T, command string) (wait func()) {
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	words := strings.Fields(command)
	cmd := exec.CommandContext(ctx, words[0], words[1:]...)
	var output bytes.Buffer
	cmd.Stdout, cmd.Stderr = &output, &output
	err := cmd.Start()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		cancel()
		_ = cmd.Wait()
	})
	return func() {
		t.Helper()
		err := cmd.Wait()
		if err != nil {
			t.Fatalf("%s: %v: %s", command, err, &output)
		}
	}
}

// datagramEndpoint returns nil on siw, having checked that it refuses.
func (n *node) datagramEndpoint(port uint16) *endpoint {
	id, _ := n.bind(verbs.Datagram, netip.AddrPortFrom(testenv.Addr(), port))
	if !testenv.OnSIW() {
		return n.equip(id)
	}
	_, err := tryResult(n, func(result func(verbs.QP, error)) { id.CreateQP(nil, verbs.QPConfig{}, result) })
	if !errors.Is(err, errors.ErrUnsupported) {
		n.Fatalf("a datagram QP on siw: %v", err)
	}
	return nil
}

// datagram is what the stock programs send: their QP number is its immediate data.
func (e *endpoint) datagram(to verbs.Peer) {
	e.Helper()
	r := inline("datagram")
	r.Op, r.Immediate = verbs.OpSendImmediate, read(e.node, e.qp.Number)
	r.To = getResult(e.node, func(result func(verbs.Address, error)) { e.pd.CreateAddress(to, result) })
	e.send(r)
	e.owned = append(e.owned, func(done func()) {
		_ = r.To.Close()
		done()
	})
}

// sender waits for a stock program's datagram of 100 bytes.
func (e *endpoint) sender() verbs.Peer {
	e.Helper()
	c := e.completion()
	for c.Op != verbs.OpReceive {
		c = e.completion()
	}
	peer := get(e.node, func() (verbs.Peer, error) { return e.pd.Sender(c, e.mem, 1) })
	if c.Bytes != verbs.DatagramHeaderSize+100 || peer.IP != testenv.Addr() || peer.QP != c.Value {
		e.Fatalf("got %+v from %+v", c, peer)
	}
	return peer
}

const udaddyPort = 7174

func TestStockUdaddyReachesUs(t *testing.T) {
	n := newNode(t)
	e := n.datagramEndpoint(udaddyPort)
	if e == nil {
		return
	}
	e.receive()
	n.startListening(e.id, 1)
	wait := start(t, "udaddy -C 1 -s "+testenv.Addr().String())
	request := n.next(e.id, verbs.EventConnectRequest).ID
	n.do(func() error { return request.Accept(verbs.ConnParams{DatagramQP: e.qp.Number()}) })
	e.datagram(e.sender())
	wait()
}

var group = netip.MustParseAddr("239.7.4.71")

func TestRemovalWithAGroupJoinedLeaksNothing(t *testing.T) {
	n := newNode(t)
	e := n.datagramEndpoint(0)
	if e == nil {
		return
	}
	e.do(func() error { return e.id.Join(group) })
	e.next(e.id, verbs.EventMulticastJoin)
	wait := testenv.RemoveDevice(t)
	n.deviceEvent(verbs.DeviceRemoved)
	n.closeOwned()
	wait()
}
