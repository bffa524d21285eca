package suite

import (
	"io"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// These cases use each asynchronous call that the provider offers, and the plain
// one in its place otherwise. The other cases use only the plain ones.
var asyncCases = []Case{
	{"ObjectsWorkAndClose", asyncObjectsWorkAndClose},
	{"CloseOvertakesCreateQP", closeOvertakesCreateQP},
	{"CloseOvertakesListen", closeOvertakesListen},
}

// either makes a call in its asynchronous form if the object has the interface I.
func either[I, O, T any](n *node, what string, object O, plain func() (T, error), async func(I, func(T, error))) (result T) {
	n.w.Helper()
	offered, ok := any(object).(I)
	if !ok {
		return get(n, what, plain)
	}
	var failure error
	finished, check := false, n.once(what)
	n.do(func() {
		async(offered, func(value T, err error) { check(); result, failure, finished = value, err, true })
	})
	n.await("the callback of "+what, func() bool { return finished })
	n.w.require(failure == nil, "%s: %s: %v", n.name, what, failure)
	return result
}

func (n *node) ownAsyncCloser(s stage, what string, object io.Closer) *resource {
	closer, ok := object.(verbs.AsyncCloser)
	if !ok {
		return n.ownCloser(s, what+".Close", object.Close)
	}
	return n.own(s, what+".CloseAsync", func(done func(error)) {
		check := n.once(what + ".CloseAsync")
		closer.CloseAsync(func(err error) { check(); done(err) })
	})
}

func (n *node) newAsyncCQ() *queue {
	q := &queue{}
	cfg := verbs.CQConfig{Depth: 128, Notify: n.wake}
	q.cq = either(n, "CreateCQ", n.device, func() (verbs.CQ, error) { return n.device.CreateCQ(cfg) },
		func(d verbs.AsyncDevice, done func(verbs.CQ, error)) { d.CreateCQAsync(cfg, done) })
	q.resource = n.ownAsyncCloser(stageCQ, "CQ", q.cq)
	return q
}

func asyncObjectsWorkAndClose(w *world) {
	n := w.client
	devices := either(n, "Devices", n.stack, n.stack.Devices, verbs.AsyncStack.DevicesAsync)
	w.require(len(devices) > 0, "no device is listed")
	n.pd = either(n, "AllocPD", n.device, n.device.AllocPD, verbs.AsyncDevice.AllocPDAsync)
	n.ownAsyncCloser(stagePD, "PD", n.pd)
	if w.can.SRQ {
		cfg := verbs.SRQConfig{Depth: 4, Segments: 1}
		srq := either(n, "CreateSRQ", n.pd, func() (verbs.SRQ, error) { return n.pd.CreateSRQ(cfg) },
			func(pd verbs.AsyncPD, done func(verbs.SRQ, error)) { pd.CreateSRQAsync(cfg, done) })
		n.ownAsyncCloser(stageSRQ, "SRQ", srq)
		w.require(read(n, srq.Depth) >= cfg.Depth, "the SRQ is too short")
	}
	if w.can.Windows {
		n.ownAsyncCloser(stageWindow, "Window", either(n, "AllocWindow", n.pd, n.pd.AllocWindow, verbs.AsyncPD.AllocWindowAsync))
	}

	listener := w.server.newID(verbs.Reliable).bind(w.anyPort())
	either(w.server, "Listen", listener.id, func() (bool, error) { return true, listener.id.Listen(32) },
		func(id verbs.AsyncID, done func(bool, error)) {
			id.ListenAsync(32, func(err error) { done(true, err) })
		})
	client := n.newID(verbs.Reliable).resolve(listener.path().Local)
	cfg := client.config(shape{sends: n.newAsyncCQ(), receives: n.newAsyncCQ()})
	client.qp = either(n, "CreateQP", client.id, func() (verbs.QP, error) { return client.id.CreateQP(n.pd, cfg) },
		func(id verbs.AsyncID, done func(verbs.QP, error)) { id.CreateQPAsync(n.pd, cfg, done) })
	n.do(func() {
		client.number, client.sizes, client.receiveQueue = client.qp.Number(), client.qp.Sizes(), client.qp
	})
	client.connect(terms(nil))
	server, _ := listener.request()
	w.establish(client, server.createQP(shape{}), terms(nil))
	w.works(client, server)

	client.receiveSlots(1)
	either(n, "Fail", client.qp, func() (bool, error) { return true, client.qp.Fail() },
		func(qp verbs.AsyncQP, done func(bool, error)) { qp.FailAsync(func(err error) { done(true, err) }) })
	client.receives.ends(0, verbs.StatusFlushed)
}

// closeBehind closes the ID right behind an asynchronous call, if it has those.
func (e *endpoint) closeBehind(what string, call func(id verbs.AsyncID, done func(error))) {
	n := e.n
	id, offered := e.id.(verbs.AsyncID)
	check, refused, closed := n.once(what), !offered, false
	e.closed = true
	n.do(func() {
		if offered {
			call(id, func(err error) { check(); refused = err != nil && !closed })
		}
		e.beginClose(func(error) { closed = true })
	})
	n.await("the callback of ID.Close", func() bool { return closed })
	e.w.require(read(n, func() bool { return refused }), "%s must report an error before the callback of Close", what)
}

func closeOvertakesCreateQP(w *world) {
	e := w.client.newID(verbs.Reliable).resolve(w.listen().path().Local)
	cfg := e.config(shape{})
	e.closeBehind("CreateQPAsync", func(id verbs.AsyncID, done func(error)) {
		id.CreateQPAsync(w.client.pd, cfg, func(_ verbs.QP, err error) { done(err) })
	})
	// No QP may be left that uses them.
	e.sends.close()
	e.receives.close()
}

func closeOvertakesListen(w *world) {
	e := w.server.newID(verbs.Reliable).bind(w.anyPort())
	addr := e.path().Local
	e.closeBehind("ListenAsync", func(id verbs.AsyncID, done func(error)) { id.ListenAsync(32, done) })
	// The port must be free again.
	w.server.newID(verbs.Reliable).bind(addr).listen()
}
