//go:build rdmavm && ibverbs

package ibv_test

import (
	"context"
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
)

// here is the device's address with any port.
func here() netip.AddrPort { return netip.AddrPortFrom(testenv.Addr(), 0) }

// node is a loop with a stack. Its fields belong to the loop.
type node struct {
	*testing.T
	loop         *loop.Loop
	stack        verbs.Stack
	events       []verbs.Event
	deviceEvents []verbs.DeviceEvent
	// owned is closed in reverse order.
	owned []func(done func())
}

func (n *node) CMEvent(e verbs.Event)           { n.events = append(n.events, e) }
func (n *node) DeviceEvent(e verbs.DeviceEvent) { n.deviceEvents = append(n.deviceEvents, e) }

func newNode(t *testing.T) *node {
	l, err := loop.New(loop.Config{})
	if err != nil {
		t.Fatal(err)
	}
	n := &node{T: t, loop: l}
	t.Cleanup(n.close)
	n.stack = get(n, func() (verbs.Stack, error) { return ibv.Provider{}.Open(l, n) })
	return n
}

func (n *node) close() {
	n.closeOwned()
	if n.stack != nil {
		n.wait(n.stack.Close)
		n.stack = nil
	}
	n.loop.Post(n.loop.Stop)
	<-n.loop.Done()
}

func (n *node) closeOwned() {
	for _, closeIt := range slices.Backward(n.owned) {
		n.wait(closeIt)
	}
	n.owned = nil
}

func (n *node) own(closeIt func(result func(error))) {
	n.owned = append(n.owned, func(done func()) {
		closeIt(func(err error) {
			if err != nil {
				n.Error(err)
			}
			done()
		})
	})
}

func try[T any](n *node, fn func() (T, error)) (T, error) {
	return loop.Call(context.Background(), n.loop, fn)
}

func get[T any](n *node, fn func() (T, error)) T {
	n.Helper()
	v, err := try(n, fn)
	if err != nil {
		n.Fatal(err)
	}
	return v
}

func tryResult[T any](n *node, call func(result func(T, error))) (T, error) {
	return loop.CallAsync(context.Background(), n.loop, call)
}

func getResult[T any](n *node, call func(result func(T, error))) T {
	n.Helper()
	v, err := tryResult(n, call)
	if err != nil {
		n.Fatal(err)
	}
	return v
}

func (n *node) startListening(id verbs.ID, backlog int) {
	n.Helper()
	getResult(n, func(result func(bool, error)) {
		id.Listen(backlog, func(err error) { result(true, err) })
	})
}

func read[T any](n *node, fn func() T) T {
	return get(n, func() (T, error) { return fn(), nil })
}

func (n *node) do(fn func() error) {
	n.Helper()
	get(n, func() (struct{}, error) { return struct{}{}, fn() })
}

// until polls, since completions raise no event on an unarmed CQ.
func (n *node) until(what string, holds func() bool) {
	n.Helper()
	for deadline := time.Now().Add(testenv.Patience); !read(n, holds); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			n.Fatalf("gave up waiting for %s, with the events %s", what, read(n, func() string { return fmt.Sprintf("%+v", n.events) }))
		}
	}
}

func (n *node) wait(begin func(done func())) {
	finished := false
	n.loop.Post(func() { begin(func() { finished = true }) })
	n.until("a callback", func() bool { return finished })
}

// next wants the next event of the id, or the next request that came to it, to be of a kind.
func (n *node) next(id verbs.ID, want verbs.EventKind) verbs.Event {
	n.Helper()
	e := n.anyNext(id, want.String())
	if e.Kind != want {
		n.Fatalf("got %v, want %v", e.Err(), want)
	}
	return e
}

func (n *node) anyNext(id verbs.ID, awaited string) (e verbs.Event) {
	n.Helper()
	n.until(awaited, func() bool {
		i := slices.IndexFunc(n.events, func(e verbs.Event) bool { return e.ID == id || e.Listener == id })
		if i >= 0 {
			e = n.events[i]
			n.events = slices.Delete(n.events, i, i+1)
		}
		return i >= 0
	})
	if e.Kind == verbs.EventConnectRequest {
		n.owned = append(n.owned, e.ID.Close)
	}
	return e
}

func (n *node) deviceEvent(kind verbs.DeviceEventKind) (e verbs.DeviceEvent) {
	n.Helper()
	n.until(kind.String(), func() bool {
		i := slices.IndexFunc(n.deviceEvents, func(e verbs.DeviceEvent) bool { return e.Kind == kind })
		if i >= 0 {
			e = n.deviceEvents[i]
			n.deviceEvents = slices.Delete(n.deviceEvents, i, i+1)
		}
		return i >= 0
	})
	return e
}

func (n *node) newID(service verbs.Service) verbs.ID {
	id := get(n, func() (verbs.ID, error) { return n.stack.NewID(service) })
	n.owned = append(n.owned, id.Close)
	return id
}

func (n *node) bind(service verbs.Service, local netip.AddrPort) (verbs.ID, verbs.Path) {
	n.Helper()
	id := n.newID(service)
	n.do(func() error { return id.Bind(local) })
	return id, read(n, id.Path)
}

func (n *node) listen(local netip.AddrPort) (verbs.ID, netip.AddrPort) {
	n.Helper()
	id, path := n.bind(verbs.Reliable, local)
	n.startListening(id, 8)
	return id, path.Local
}

func (n *node) resolve(service verbs.Service, dst netip.AddrPort) verbs.ID {
	n.Helper()
	id := n.newID(service)
	n.do(func() error { return id.ResolveAddr(netip.Addr{}, dst) })
	n.next(id, verbs.EventAddrResolved)
	n.do(id.ResolveRoute)
	n.next(id, verbs.EventRouteResolved)
	return id
}

// domain returns a PD on the device under test, where it leaves no id.
func (n *node) domain() (verbs.Device, verbs.PD) {
	id, path := n.bind(verbs.Reliable, here())
	pd := getResult(n, path.Device.AllocPD)
	n.own(pd.Close)
	n.wait(id.Close)
	return path.Device, pd
}

func (n *node) register(pd verbs.PD, mem []byte, access verbs.Access) (mr verbs.MR, err error) {
	n.wait(func(done func()) {
		pd.Register(mem, access, func(m verbs.MR, e error) {
			mr, err = m, e
			done()
		})
	})
	if err == nil {
		n.owned = append(n.owned, func(done func()) { mr.Close(func(error) { done() }) })
	}
	return mr, err
}

// endpoint is an id with a QP and all that it needs.
type endpoint struct {
	*node
	id  verbs.ID
	pd  verbs.PD
	cq  verbs.CQ
	qp  verbs.QP
	mem []byte
	key uint32
}

func (n *node) equip(id verbs.ID) *endpoint {
	n.Helper()
	e, device := &endpoint{node: n, id: id, mem: make([]byte, 8192)}, read(n, id.Path).Device
	e.pd = getResult(n, device.AllocPD)
	n.own(e.pd.Close)
	e.cq = getResult(n, func(result func(verbs.CQ, error)) { device.CreateCQ(verbs.CQConfig{Depth: 512}, result) })
	n.own(e.cq.Close)
	mr, err := n.register(e.pd, e.mem, verbs.LocalWrite)
	if err != nil {
		n.Fatal(err)
	}
	e.key = mr.LocalKey()
	sizes := verbs.QPSizes{SendDepth: 128, ReceiveDepth: 128, Inline: 64}
	e.qp = getResult(n, func(result func(verbs.QP, error)) {
		id.CreateQP(e.pd, verbs.QPConfig{SendCQ: e.cq, ReceiveCQ: e.cq, Sizes: sizes}, result)
	})
	n.owned = append(n.owned, id.Close)
	return e
}

var terms = verbs.ConnParams{InitiatorDepth: 4, ResponderResources: 4, RetryCount: 7, RNRRetryCount: 7}

func (n *node) dial(dst netip.AddrPort) *endpoint {
	n.Helper()
	e := n.equip(n.resolve(verbs.Reliable, dst))
	n.do(func() error { return e.id.Connect(terms) })
	return e
}

func connect(from, to *node, listener verbs.ID, dst netip.AddrPort) (client, server *endpoint) {
	from.Helper()
	client = from.dial(dst)
	server = to.equip(to.next(listener, verbs.EventConnectRequest).ID)
	to.do(func() error { return server.id.Accept(terms) })
	from.next(client.id, verbs.EventEstablished)
	to.next(server.id, verbs.EventEstablished)
	client.says(server, "hello")
	return client, server
}

func pair(from, to *node) (client, server *endpoint) {
	from.Helper()
	listener, dst := to.listen(here())
	return connect(from, to, listener, dst)
}

func (e *endpoint) receive() {
	get(e.node, func() (int, error) {
		return e.qp.PostReceive([]verbs.ReceiveRequest{{Segments: []verbs.Segment{{Bytes: e.mem[:4096], Key: e.key}}}})
	})
}

func (e *endpoint) send(r verbs.SendRequest) {
	e.Helper()
	r.Flags |= verbs.Signalled
	get(e.node, func() (int, error) { return e.qp.PostSend([]verbs.SendRequest{r}) })
}

func (e *endpoint) completion() verbs.Completion {
	e.Helper()
	var c [1]verbs.Completion
	e.until("a completion", func() bool {
		n, _ := e.cq.Poll(c[:])
		return n == 1
	})
	err := c[0].Err()
	if err != nil {
		e.Fatal(err)
	}
	return c[0]
}

func inline(text string) verbs.SendRequest {
	return verbs.SendRequest{Flags: verbs.Inline, Segments: []verbs.Segment{{Bytes: []byte(text)}}}
}

func (e *endpoint) says(peer *endpoint, text string) {
	e.Helper()
	peer.receive()
	e.send(inline(text))
	e.completion()
	got := string(peer.mem[:peer.completion().Bytes])
	if got != text {
		e.Fatalf("received %q, want %q", got, text)
	}
}

// run runs a command in the guest.
func run(t *testing.T, command string) {
	t.Helper()
	words := strings.Fields(command)
	output, err := exec.Command(words[0], words[1:]...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", command, err, output)
	}
}
