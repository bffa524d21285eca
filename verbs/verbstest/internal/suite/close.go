package suite

import (
	"github.com/rdmareactor/rdmareactor/verbs"
)

var closeCases = []Case{
	{"ClientDisconnects", func(w *world) { w.disconnects(w.pair()) }},
	{"ServerDisconnects", func(w *world) {
		client, server := w.pair()
		w.disconnects(server, client)
	}},
	{"BothDisconnectAtOnce", bothDisconnectAtOnce},
	{"CompletedSendsOutliveDisconnect", completedSendsOutliveDisconnect},
	{"AtEveryStepOfADial", closeAtEveryStepOfADial},
	{"UnansweredRequest", closeUnansweredRequest},
	{"DiallerBeforeTheAnswer", closeDiallerBeforeTheAnswer},
	{"RightAfterAccept", closeRightAfterAccept},
	{"EstablishedTellsThePeer", closeEstablished},
	{"ListenerFreesItsPort", listenerFreesItsPort},
	{"ListenerSparesItsConnections", listenerSparesItsConnections},
	{"ReturnsBuffers", closeReturnsBuffers},
	{"FailFlushes", failFlushes},
}

var dialFailures = []verbs.EventKind{verbs.EventRejected, verbs.EventUnreachable, verbs.EventConnectError}

func (w *world) disconnects(first, second *endpoint) {
	w.Helper()
	ends := []*endpoint{first, second}
	for _, e := range ends {
		e.receiveSlots(2)
	}
	first.n.must("Disconnect", first.id.Disconnect)
	second.expect(verbs.EventDisconnected)
	second.n.must("Disconnect in answer", second.id.Disconnect)
	first.expect(verbs.EventDisconnected)
	for _, e := range ends {
		e.receives.ends(0, verbs.StatusFlushed)
		e.receives.ends(1, verbs.StatusFlushed)
		e.n.never("second DISCONNECTED", func() bool { return e.hasEvent(verbs.EventDisconnected) })
	}
}

func bothDisconnectAtOnce(w *world) {
	client, server := w.pair()
	w.client.must("Disconnect", client.id.Disconnect)
	w.server.must("Disconnect", server.id.Disconnect)
	client.expect(verbs.EventDisconnected)
	server.expect(verbs.EventDisconnected)
}

func completedSendsOutliveDisconnect(w *world) {
	const count = 16
	client, server := w.pair()
	sink := server.receiveSlots(count)
	requests, source := w.client.slotSends(count)
	client.post(requests...)
	w.client.await("the sends", func() bool { return client.sends.poll() == count })
	w.client.must("Disconnect", client.id.Disconnect)
	server.expect(verbs.EventDisconnected)
	w.server.must("Disconnect in answer", server.id.Disconnect)
	for _, r := range requests {
		client.completes(r)
		server.received(r.ID, slot)
	}
	w.wantBytes("the messages", sink.contents(), source.mem)
}

// closeDuring closes the ID in the very turn that starts a step.
func (e *endpoint) closeDuring(step func() error) {
	e.w.Helper()
	closeID := e.beginClose
	e.beginClose = func(done func(error)) {
		err := step()
		closeID(func(error) { done(err) })
	}
	e.close()
}

func closeAtEveryStepOfADial(w *world) {
	// Nobody listens, so that no dial stays pending on a kernel iWARP device.
	dst := w.server.newID(verbs.Reliable).bind(w.anyPort()).path().Local
	fresh := func() *endpoint { return w.client.newID(verbs.Reliable) }
	fresh().close()
	fresh().bind(w.anyPort()).close()

	e := fresh()
	e.closeDuring(func() error { return e.id.ResolveAddr(w.Addr, dst) })
	e = fresh()
	e.resolveAddr(w.Addr, dst)
	e.closeDuring(e.id.ResolveRoute)
	fresh().resolve(dst).close()
	e = w.dialler(dst)
	e.receiveSlots(2)
	e.close()
	e = w.dialler(dst)
	e.closeDuring(func() error { return e.id.Connect(terms(nil)) })
	e = w.dialler(dst).connect(terms(nil))
	e.expect(verbs.EventRejected)
	e.close()
	w.works(w.pair())
}

func closeUnansweredRequest(w *world) {
	client, server := w.pending()
	server.close()
	client.expect(dialFailures...)
}

func closeDiallerBeforeTheAnswer(w *world) {
	client, server := w.pending()
	server.createQP(shape{})
	// A kernel iWARP device finishes this Close only once the dial is answered.
	finished := false
	client.closed = true
	w.client.do(func() { client.beginClose(func(error) { finished = true }) })
	w.client.within(quietSpell, func() bool { return finished })
	if w.server.try(func() error { return server.id.Accept(terms(nil)) }) == nil {
		ends := append([]verbs.EventKind{verbs.EventDisconnected}, dialFailures...)
		if server.expect(append(ends, verbs.EventEstablished)...).Kind == verbs.EventEstablished {
			server.expect(ends...)
		}
	}
	server.close()
	w.client.await("the callback of ID.Close", func() bool { return finished })
}

func closeRightAfterAccept(w *world) {
	client, server := w.pending()
	server.createQP(shape{}).closeDuring(func() error { return server.id.Accept(terms(nil)) })
	if client.expect(append(dialFailures, verbs.EventEstablished)...).Kind == verbs.EventEstablished {
		client.expect(verbs.EventDisconnected, verbs.EventRejected)
	}
}

func closeEstablished(w *world) {
	client, server := w.pair()
	client.close()
	server.expect(verbs.EventDisconnected)
	client, server = w.pair()
	server.close()
	client.expect(verbs.EventDisconnected)
	client, server = w.pair()
	client.closeDuring(client.id.Disconnect)
	server.expect(verbs.EventDisconnected)
}

func listenerFreesItsPort(w *world) {
	listener := w.listen()
	addr := listener.path().Local
	listener.close()
	again := w.server.newID(verbs.Reliable).bind(addr)
	w.refused(addr)
	again.listen()
	client := w.dialler(addr).connect(terms(nil))
	server, _ := again.request()
	w.establish(client, server.createQP(shape{}), terms(nil))
}

func listenerSparesItsConnections(w *world) {
	listener := w.listen()
	client := w.dialler(listener.path().Local).connect(terms(nil))
	server, _ := listener.request()
	w.establish(client, server.createQP(shape{}), terms(nil))
	listener.close()
	w.works(client, server)
}

func closeReturnsBuffers(w *world) {
	const size = 256 << 10
	client, server := w.pair()
	source, sink := w.server.register(pattern(size, 1), verbs.RemoteRead), w.client.blank(size)
	server.receiveSlots(1)
	client.post(remote(verbs.OpRead, sink.whole(), source, 0))
	client.close()
	w.client.do(func() { clear(sink.mem) })
	server.breaks()
	w.client.pause()
	w.wantBytes("the sink of a Read after Close", sink.contents(), make([]byte, size))
}

func failFlushes(w *world) {
	const count = 4
	client, server := w.pair()
	client.receiveSlots(count)
	requests, _ := w.client.slotSends(count + 1)
	outcomes := []verbs.Status{verbs.StatusFlushed}
	if w.can.RNRRetry {
		// With no receive at the peer, none of these can have finished.
		for i := range count {
			requests[i].Flags = 0
		}
	} else {
		server.receiveSlots(count)
		outcomes = append(outcomes, verbs.StatusOK)
	}
	w.client.mustCall("PostSend and Fail", func(result func(error)) {
		_, err := postSend(client.qp, requests[:count])
		if err != nil {
			result(err)
			return
		}
		client.qp.Fail(result)
	})
	for i := range uint64(count) {
		if client.sends.ends(i, outcomes...).Status == verbs.StatusFlushed {
			outcomes = outcomes[:1]
		}
		c := client.receives.ends(i, verbs.StatusFlushed)
		w.require(c.QP == client.number, "a flushed receive of QP %d names QP %d", client.number, c.QP)
	}
	taken, _ := client.offer(requests[count])
	if taken == 1 {
		client.sends.ends(count, verbs.StatusFlushed)
	}
	client.sends.staysEmpty()
}
