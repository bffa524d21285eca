//go:build linux

package iwarp_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// patience is how long a test waits before it fails.
const patience = 30 * time.Second

const allRights = verbs.LocalWrite | verbs.RemoteRead | verbs.RemoteWrite | verbs.BindWindows

var (
	localhost = netip.MustParseAddrPort("127.0.0.1:0")
	someReads = verbs.ConnParams{InitiatorDepth: 4, ResponderResources: 4}
)

// node is a stack on a loop of its own, driven from the test's goroutine.
type node struct {
	t      testing.TB
	loop   *loop.Loop
	stack  verbs.Stack
	device verbs.Device
	pd     verbs.PD
	events chan verbs.Event
	ids    []verbs.ID
}

func (n *node) CMEvent(e verbs.Event) {
	if e.Kind == verbs.EventConnectRequest {
		n.ids = append(n.ids, e.ID)
	}
	n.events <- e
}

func (*node) DeviceEvent(verbs.DeviceEvent) {}

func newNode(t testing.TB, p iwarp.Provider) *node {
	l, err := loop.New(loop.Config{})
	if err != nil {
		t.Fatal(err)
	}
	n := &node{t: t, loop: l, events: make(chan verbs.Event, 4096)}
	n.stack = get(n, func() (verbs.Stack, error) { return p.Open(l, n) })
	t.Cleanup(n.close)
	id := n.bound(verbs.Reliable, localhost)
	n.device = n.path(id).Device
	n.pd = getResult(n, n.device.AllocPD)
	n.closeID(id)
	return n
}

func (n *node) close() {
	n.loop.Post(func() {
		for _, id := range n.ids {
			id.Close(func() {})
		}
		n.stack.Close(n.loop.Stop)
	})
	await(n.t, n.loop.Done(), "the loop's end")
}

func await[T any](t testing.TB, c <-chan T, what string) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(patience):
		t.Fatalf("gave up waiting for %s", what)
		panic("unreachable")
	}
}

// get runs fn on the loop, and fails the test if fn does.
func get[T any](n *node, fn func() (T, error)) T {
	n.t.Helper()
	v, err := loop.Call(context.Background(), n.loop, fn)
	if err != nil {
		n.t.Fatal(err)
	}
	return v
}

// getResult makes a call that has a result, which this provider must give at once.
func getResult[T any](n *node, call func(result func(T, error))) T {
	n.t.Helper()
	return get(n, func() (v T, err error) {
		err = errors.New("the result did not come inside the call")
		call(func(value T, failure error) { v, err = value, failure })
		return v, err
	})
}

func (n *node) startListening(id verbs.ID, backlog int) {
	n.t.Helper()
	getResult(n, func(result func(bool, error)) {
		id.Listen(backlog, func(err error) { result(true, err) })
	})
}

func (n *node) try(fn func() error) error {
	_, err := loop.Call(context.Background(), n.loop, func() (struct{}, error) { return struct{}{}, fn() })
	return err
}

func (n *node) do(fn func() error) {
	n.t.Helper()
	err := n.try(fn)
	if err != nil {
		n.t.Fatal(err)
	}
}

func (n *node) expect(kind verbs.EventKind) verbs.Event {
	n.t.Helper()
	e := await(n.t, n.events, kind.String())
	if e.Kind != kind {
		n.t.Fatalf("got %v, want %v", e.Err(), kind)
	}
	return e
}

func (n *node) newID(service verbs.Service) verbs.ID {
	return get(n, func() (verbs.ID, error) {
		id, err := n.stack.NewID(service)
		n.ids = append(n.ids, id)
		return id, err
	})
}

func (n *node) closeID(id verbs.ID) {
	done := make(chan struct{})
	n.loop.Post(func() { id.Close(func() { close(done) }) })
	await(n.t, done, "an ID to close")
}

func (n *node) path(id verbs.ID) verbs.Path {
	return get(n, func() (verbs.Path, error) { return id.Path(), nil })
}

func (n *node) bound(service verbs.Service, addr netip.AddrPort) verbs.ID {
	id := n.newID(service)
	n.do(func() error { return id.Bind(addr) })
	return id
}

func (n *node) listen(backlog int) netip.AddrPort {
	id := n.bound(verbs.Reliable, localhost)
	n.startListening(id, backlog)
	return n.path(id).Local
}

func (n *node) resolved(service verbs.Service, to netip.AddrPort) verbs.ID {
	id := n.newID(service)
	n.do(func() error { return id.ResolveAddr(netip.Addr{}, to) })
	n.expect(verbs.EventAddrResolved)
	n.do(id.ResolveRoute)
	n.expect(verbs.EventRouteResolved)
	return id
}

// memory is a registered region.
type memory struct {
	verbs.MR
	bytes []byte
}

func (m memory) all() []verbs.Segment { return m.part(0, len(m.bytes)) }

func (m memory) part(from, to int) []verbs.Segment {
	return []verbs.Segment{{Bytes: m.bytes[from:to], Key: m.LocalKey()}}
}

func (n *node) register(b []byte, access verbs.Access) memory {
	done := make(chan error, 1)
	m := memory{bytes: b}
	n.loop.Post(func() {
		n.pd.Register(b, access, func(mr verbs.MR, err error) {
			m.MR = mr
			done <- err
		})
	})
	err := await(n.t, done, "a registration")
	if err != nil {
		n.t.Fatal(err)
	}
	return m
}

func (n *node) deregister(m memory) {
	done := make(chan error, 1)
	n.loop.Post(func() { m.Close(func(err error) { done <- err }) })
	err := await(n.t, done, "a deregistration")
	if err != nil {
		n.t.Fatal(err)
	}
}

func noise(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(b)
	return b
}

// end is an ID with a QP and a CQ of its own.
type end struct {
	*node
	id   verbs.ID
	qp   verbs.QP
	cq   verbs.CQ
	wake chan struct{}
	// notify, if set, takes over from wake.
	notify func()
}

func (n *node) equip(id verbs.ID) *end {
	e := &end{node: n, id: id, wake: make(chan struct{}, 1)}
	e.cq = getResult(n, func(result func(verbs.CQ, error)) {
		n.device.CreateCQ(verbs.CQConfig{Depth: 1024, Notify: e.notified}, result)
	})
	sizes := verbs.QPSizes{SendDepth: 256, ReceiveDepth: 256, SendSegments: 4, ReceiveSegments: 4, Inline: 512}
	e.qp = getResult(n, func(result func(verbs.QP, error)) {
		id.CreateQP(n.pd, verbs.QPConfig{SendCQ: e.cq, ReceiveCQ: e.cq, Sizes: sizes}, result)
	})
	return e
}

func (e *end) notified() {
	if e.notify != nil {
		e.notify()
		return
	}
	select {
	case e.wake <- struct{}{}:
	default:
	}
}

func (n *node) dial(to netip.AddrPort, params verbs.ConnParams) *end {
	e := n.equip(n.resolved(verbs.Reliable, to))
	n.do(func() error { return e.id.Connect(params) })
	return e
}

func (n *node) accept() *end {
	e := n.equip(n.expect(verbs.EventConnectRequest).ID)
	n.do(func() error { return e.id.Accept(someReads) })
	return e
}

func connect(a, b *node) (client, server *end) {
	client = a.dial(b.listen(8), someReads)
	server = b.accept()
	a.expect(verbs.EventEstablished)
	b.expect(verbs.EventEstablished)
	return client, server
}

func pair(t testing.TB, p iwarp.Provider) (client, server *end) {
	return connect(newNode(t, p), newNode(t, p))
}

// post signals every request.
func (e *end) post(requests ...verbs.SendRequest) {
	e.t.Helper()
	for i := range requests {
		requests[i].Flags |= verbs.Signalled
	}
	get(e.node, func() (int, error) { return e.qp.PostSend(requests) })
}

func (e *end) receiveInto(segments []verbs.Segment) {
	e.t.Helper()
	get(e.node, func() (int, error) { return e.qp.PostReceive([]verbs.ReceiveRequest{{Segments: segments}}) })
}

// completion waits for the next one, which must have the given status.
func (e *end) completion(status verbs.Status) verbs.Completion {
	e.t.Helper()
	var c [1]verbs.Completion
	for get(e.node, func() (int, error) {
		n, err := e.cq.Poll(c[:])
		return n, errors.Join(err, e.cq.Arm(verbs.ArmAny))
	}) == 0 {
		await(e.t, e.wake, "a completion")
	}
	if c[0].Status != status {
		e.t.Fatalf("got completion %+v, want %v", c[0], status)
	}
	return c[0]
}

// lend binds a new window to all of m, and returns its key.
func (e *end) lend(m memory, access verbs.Access) uint32 {
	w := getResult(e.node, e.pd.AllocWindow)
	key := w.Key() ^ 1
	e.post(verbs.SendRequest{Op: verbs.OpBind, Key: key, Bind: &verbs.Binding{Window: w, Region: m.MR, Length: len(m.bytes), Access: access}})
	e.completion(verbs.StatusOK)
	return key
}

func remote(op verbs.Opcode, local []verbs.Segment, m memory) verbs.SendRequest {
	return verbs.SendRequest{Op: op, Segments: local, Key: m.RemoteKey(), RemoteAddr: m.Addr()}
}
