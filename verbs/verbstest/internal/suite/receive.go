package suite

import (
	"slices"

	"github.com/rdmareactor/rdmareactor/verbs"
)

var receiveCases = []Case{
	{"FullQueue", fullReceiveQueue},
	{"TooSmallEndsTheConnection", receiveTooSmall},
	{"Missing", missingReceive},
	{"MissingWithFewRetries", missingReceiveWithFewRetries},
	{"SRQServesManyQPs", srqServesManyQueuePairs},
	{"SRQOutlivesAFailedQP", srqOutlivesAFailedQP},
	{"SRQLimitFiresOnce", srqLimitFiresOnce},
	{"Allowance", receiveAllowance},
}

func fullReceiveQueue(w *world) {
	n := w.client
	sink := n.blank(slot)
	overfill := func(what string, q verbs.ReceiveQueue, depth int) {
		requests := slices.Repeat([]verbs.ReceiveRequest{{Segments: sink.whole()}}, 4*depth)
		taken, err := attempt(n, func() (int, error) { return q.PostReceive(requests) })
		w.wantError("overfilling "+what, err, verbs.ErrQueueFull)
		w.require(taken >= depth && taken < len(requests), "%s of depth %d took %d", what, depth, taken)
	}
	e := w.dialler(w.listen().path().Local)
	overfill("a receive queue", e.qp, e.sizes.ReceiveDepth)
	s := n.newSRQ(8)
	if s != nil {
		overfill("an SRQ", s.srq, read(n, s.srq.Depth))
	}
}

func receiveTooSmall(w *world) {
	bystander, itsPeer := w.pair()
	client, server := w.pair()
	source, sink := w.client.register(pattern(64, 1), 0), w.server.blank(64)
	server.receive(1, sink.span(0, 63))
	client.post(send(1, source.whole()))
	// Devices differ in the status that they give.
	server.receives.ends(1)
	server.breaks()
	client.breaks()
	w.require(sink.contents()[63] == 0, "the message ran past its buffer")
	w.works(bystander, itsPeer)
}

func missingReceive(w *world) {
	client, server := w.pair()
	requests, source := w.client.slotSends(1)
	client.post(requests...)
	if !w.can.RNRRetry {
		server.breaks()
		client.breaks()
		return
	}
	client.sends.staysEmpty()
	sink := server.receiveSlots(1)
	server.received(0, slot)
	client.completes(requests[0])
	w.wantBytes("the retried message", sink.contents(), source.mem)
}

func missingReceiveWithFewRetries(w *world) {
	p := terms(nil)
	p.RNRRetryCount = 1
	client, _ := w.pairOf(shape{}, shape{}, p)
	requests, _ := w.client.slotSends(1)
	if w.can.RNRRetry {
		// A failure has a completion even if none was asked for.
		requests[0].Flags = 0
	}
	client.post(requests...)
	if w.can.RNRRetry {
		client.sends.ends(0, verbs.StatusRNRRetryExceeded)
	}
	client.breaks()
}

// sharedPairs makes two connections whose servers share an SRQ, if there is
// one, and a receive CQ.
func (w *world) sharedPairs(srq *sharedQueue) (clients, servers [2]*endpoint) {
	w.Helper()
	shared := shape{srq: srq, receives: w.server.newCQ(verbs.CQConfig{Depth: 128})}
	for i := range clients {
		clients[i], servers[i] = w.pairOf(shape{}, shared, terms(nil))
	}
	return clients, servers
}

func srqServesManyQueuePairs(w *world) {
	srq := w.server.newSRQ(8)
	if srq == nil {
		return
	}
	clients, servers := w.sharedPairs(srq)
	sink := servers[0].receiveSlots(8)
	requests, source := w.client.slotSends(6)
	taken := make([]bool, 8)
	for i, r := range requests {
		clients[i%2].perform(r)
		at := servers[i%2].receivedShared(taken)
		w.wantBytes("the message", sink.contents()[at*slot:][:slot], source.mem[i*slot:][:slot])
	}
	servers[0].close()
	servers[1].close()
	srq.close()
	servers[0].receives.staysEmpty()
}

func srqOutlivesAFailedQP(w *world) {
	srq := w.server.newSRQ(8)
	if srq == nil {
		return
	}
	clients, servers := w.sharedPairs(srq)
	servers[0].receiveSlots(4)
	w.server.mustCall("Fail", servers[0].qp.Fail)
	if w.can.LastWQE {
		w.server.await("QPLastWQE", func() bool {
			return w.server.countDeviceEvents(verbs.DeviceEvent{Kind: verbs.QPLastWQE, QP: servers[0].qp}) > 0
		})
	}
	servers[0].receives.staysEmpty()
	servers[0].close()
	requests, _ := w.client.slotSends(4)
	taken := make([]bool, 4)
	for _, r := range requests {
		clients[1].perform(r)
		servers[1].receivedShared(taken)
	}
}

func srqLimitFiresOnce(w *world) {
	srq := w.server.newSRQ(8)
	if srq == nil {
		return
	}
	client, server := w.pairOf(shape{}, shape{srq: srq}, terms(nil))
	events := func() int { return w.server.countDeviceEvents(verbs.DeviceEvent{Kind: verbs.SRQLimit, SRQ: srq.srq}) }
	requests, _ := w.client.slotSends(8)
	taken := make([]bool, 8)
	consume := func(from, to int) {
		for _, r := range requests[from:to] {
			client.perform(r)
			server.receivedShared(taken)
		}
	}
	for round := range 2 {
		server.receiveSlots(8)
		clear(taken)
		w.server.must("SetLimit", func() error { return srq.srq.SetLimit(4) })
		// Devices differ by one in where they draw the line.
		consume(0, 3)
		w.server.never("SRQLimit above the limit", func() bool { return events() > round })
		consume(3, 6)
		w.server.await("SRQLimit", func() bool { return events() > round })
		consume(6, 8)
		w.server.never("second SRQLimit", func() bool { return events() > round+1 })
	}
	w.require(read(w.client, func() bool {
		return !slices.ContainsFunc(w.client.deviceEvents, func(e verbs.DeviceEvent) bool { return e.Kind == verbs.SRQLimit })
	}), "SRQLimit reached a stack that does not own the SRQ")
}

func receiveAllowance(w *world) {
	srq := w.server.newSRQ(8)
	if srq == nil {
		return
	}
	clients, servers := w.sharedPairs(srq)
	servers[0].receiveSlots(8)
	limiter, limited := servers[0].qp.(verbs.ReceiveLimiter)
	if limited {
		w.server.do(func() {
			limiter.AllowReceives(1)
			limiter.AllowReceives(2)
		})
	}
	requests, _ := w.client.slotSends(4)
	taken := make([]bool, 8)
	for _, r := range requests[:3] {
		clients[0].perform(r)
		servers[0].receivedShared(taken)
	}
	clients[0].post(requests[3])
	if !limited {
		servers[0].receivedShared(taken)
		return
	}
	servers[0].breaks()
	clients[0].breaks()
	// The message beyond the allowance must not have cost the others a buffer.
	clients[1].perform(requests[3])
	servers[1].receivedShared(taken)
}
