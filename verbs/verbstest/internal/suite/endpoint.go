package suite

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// endpoint is an ID, with its QP once it has one.
type endpoint struct {
	*resource
	w               *world
	id              verbs.ID
	qp              verbs.QP
	number          uint32
	sizes           verbs.QPSizes
	receiveQueue    verbs.ReceiveQueue
	sends, receives *queue
}

func (n *node) newID(service verbs.Service) *endpoint {
	n.w.Helper()
	return n.ownID(get(n, "NewID", func() (verbs.ID, error) { return n.stack.NewID(service) }))
}

func (n *node) ownID(id verbs.ID) *endpoint {
	return &endpoint{w: n.w, id: id, resource: n.own(stageID, "ID.Close", func(done func(error)) {
		n.gone[id] = true
		id.Close(n.done("ID.Close", done))
	})}
}

func (e *endpoint) path() verbs.Path { return read(e.n, e.id.Path) }

// expect takes the ID's next event, which must be of one of the kinds.
func (e *endpoint) expect(kinds ...verbs.EventKind) (event verbs.Event) {
	e.w.Helper()
	e.n.await(fmt.Sprintf("one of %v", kinds), func() (found bool) {
		event, found = e.n.takeEvent(func(v verbs.Event) bool {
			return v.Kind != verbs.EventTimewaitExit && (v.ID == e.id || v.Listener == e.id)
		})
		return found
	})
	e.w.require(slices.Contains(kinds, event.Kind), "%s: got %v, want %v", e.n.name, event.Err(), kinds)
	return event
}

// hasEvent reports, on the loop, whether an event of the kind waits to be taken.
func (e *endpoint) hasEvent(kind verbs.EventKind) bool {
	return slices.ContainsFunc(e.n.events, func(v verbs.Event) bool { return v.ID == e.id && v.Kind == kind })
}

func (e *endpoint) bind(addr netip.AddrPort) *endpoint {
	e.w.Helper()
	e.n.must("Bind", func() error { return e.id.Bind(addr) })
	return e
}

func (e *endpoint) listen() *endpoint {
	e.w.Helper()
	e.n.mustCall("Listen", func(result func(error)) { e.id.Listen(32, result) })
	return e
}

func (w *world) anyPort() netip.AddrPort { return netip.AddrPortFrom(w.Addr, 0) }

func (w *world) listen() *endpoint {
	w.Helper()
	return w.server.newID(verbs.Reliable).bind(w.anyPort()).listen()
}

func (e *endpoint) resolveAddr(src netip.Addr, dst netip.AddrPort) {
	e.w.Helper()
	e.n.must("ResolveAddr", func() error { return e.id.ResolveAddr(src, dst) })
	e.expect(verbs.EventAddrResolved)
}

func (e *endpoint) resolveRoute() {
	e.w.Helper()
	e.n.must("ResolveRoute", e.id.ResolveRoute)
	e.expect(verbs.EventRouteResolved)
}

func (e *endpoint) resolve(dst netip.AddrPort) *endpoint {
	e.w.Helper()
	e.resolveAddr(e.w.Addr, dst)
	e.resolveRoute()
	return e
}

// shape describes a QP. Zero fields take the usual values.
type shape struct {
	sizes           verbs.QPSizes
	srq             *sharedQueue
	sends, receives *queue
}

var usualSizes = verbs.QPSizes{SendDepth: 32, ReceiveDepth: 32, SendSegments: 3, ReceiveSegments: 3, Inline: 32}

func (e *endpoint) config(s shape) verbs.QPConfig {
	e.w.Helper()
	if s.sizes == (verbs.QPSizes{}) {
		s.sizes = usualSizes
	}
	for _, q := range []**queue{&s.sends, &s.receives} {
		if *q == nil {
			*q = e.n.newCQ(verbs.CQConfig{Depth: 128})
		}
	}
	e.sends, e.receives = s.sends, s.receives
	cfg := verbs.QPConfig{SendCQ: s.sends.cq, ReceiveCQ: s.receives.cq, Sizes: s.sizes}
	if s.srq != nil {
		cfg.SRQ = s.srq.srq
	}
	return cfg
}

func (e *endpoint) tryCreateQP(s shape) error {
	e.w.Helper()
	cfg := e.config(s)
	qp, err := tryResult(e.n, "CreateQP", func(result func(verbs.QP, error)) { e.id.CreateQP(e.n.pd, cfg, result) })
	if err != nil {
		return err
	}
	e.n.do(func() { e.qp, e.number, e.sizes, e.receiveQueue = qp, qp.Number(), qp.Sizes(), qp })
	if cfg.SRQ != nil {
		e.receiveQueue = cfg.SRQ
	}
	return nil
}

func (e *endpoint) createQP(s shape) *endpoint {
	e.w.Helper()
	err := e.tryCreateQP(s)
	e.w.require(err == nil, "%s: CreateQP: %v", e.n.name, err)
	return e
}

func terms(privateData []byte) verbs.ConnParams {
	return verbs.ConnParams{PrivateData: privateData, InitiatorDepth: 4, ResponderResources: 4, RetryCount: 7, RNRRetryCount: 7}
}

// dialler is ready to connect to dst.
func (w *world) dialler(dst netip.AddrPort) *endpoint {
	w.Helper()
	return w.client.newID(verbs.Reliable).resolve(dst).createQP(shape{})
}

func (e *endpoint) connect(p verbs.ConnParams) *endpoint {
	e.w.Helper()
	e.n.must("Connect", func() error {
		p := lend(p)
		defer clear(p.PrivateData)
		return e.id.Connect(p)
	})
	return e
}

func (e *endpoint) accept(p verbs.ConnParams) {
	e.w.Helper()
	e.n.must("Accept", func() error {
		p := lend(p)
		defer clear(p.PrivateData)
		return e.id.Accept(p)
	})
}

// lend copies the private data, so that it can be overwritten after the call.
func lend(p verbs.ConnParams) verbs.ConnParams {
	p.PrivateData = slices.Clone(p.PrivateData)
	return p
}

// request takes a listener's next request.
func (e *endpoint) request() (*endpoint, verbs.Event) {
	e.w.Helper()
	event := e.expect(verbs.EventConnectRequest)
	e.w.require(event.Listener == e.id && event.ID != nil && event.ID != e.id, "a request must name its listener and a new ID")
	return e.n.ownID(event.ID), event
}

// pending returns both ends of a request that has not been answered.
func (w *world) pending() (client, server *endpoint) {
	w.Helper()
	listener := w.listen()
	client = w.dialler(listener.path().Local).connect(terms(nil))
	server, _ = listener.request()
	return client, server
}

func (w *world) establish(client, server *endpoint, p verbs.ConnParams) verbs.Event {
	w.Helper()
	server.accept(p)
	event := client.expect(verbs.EventEstablished)
	server.expect(verbs.EventEstablished)
	return event
}

// pair returns a connection on which the client sends first, as iWARP demands.
func (w *world) pair() (client, server *endpoint) {
	w.Helper()
	return w.pairOf(shape{}, shape{}, terms(nil))
}

func (w *world) pairOf(clientShape, serverShape shape, p verbs.ConnParams) (client, server *endpoint) {
	w.Helper()
	listener := w.listen()
	client = w.client.newID(verbs.Reliable).resolve(listener.path().Local).createQP(clientShape).connect(p)
	server, _ = listener.request()
	w.establish(client, server.createQP(serverShape), p)
	return client, server
}

func (e *endpoint) query() verbs.QPStatus { return get(e.n, "Query", e.qp.Query) }

// breaks waits for the end of the connection. An iWARP device says so with an
// event; others may only fail the QP.
func (e *endpoint) breaks() {
	e.w.Helper()
	e.n.await("the connection to end", func() bool {
		status, err := e.qp.Query()
		return e.hasEvent(verbs.EventDisconnected) || err == nil && status.State == verbs.QPFailed
	})
}
