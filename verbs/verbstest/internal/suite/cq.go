package suite

import (
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

var cqCases = []Case{
	{"NotifiesOncePerArm", notifiesOncePerArm},
	{"SolicitedArming", solicitedArming},
	{"PollFillsItsBatch", pollFillsItsBatch},
	{"ModerationLosesNoWakeUp", moderationLosesNoWakeUp},
	{"Vectors", completionVectors},
	{"SharedByBothQueues", cqSharedByBothQueues},
}

func (q *queue) arm(mode verbs.ArmMode) {
	q.n.w.Helper()
	q.n.must("Arm", func() error { return q.cq.Arm(mode) })
}

// wakes waits, without polling, until the CQ has notified count times in all.
func (q *queue) wakes(count int) {
	q.n.w.Helper()
	q.n.await("Notify", func() bool { return q.notified >= count })
}

func (q *queue) sleeps(count int) {
	q.n.w.Helper()
	q.n.never("Notify", func() bool { return q.notified > count })
}

func notifiesOncePerArm(w *world) {
	client, server := w.pair()
	server.receiveSlots(5)
	requests, _ := w.client.slotSends(5)
	client.perform(requests[0])
	server.received(0, slot)
	server.receives.sleeps(0)
	for round := range 2 {
		server.receives.arm(verbs.ArmAny)
		client.sends.arm(verbs.ArmAny)
		for _, r := range requests[1+2*round:][:2] {
			client.post(r)
			server.receives.wakes(round + 1)
			client.sends.wakes(round + 1)
			client.completes(r)
			server.received(r.ID, slot)
		}
		server.receives.sleeps(round + 1)
	}
}

func solicitedArming(w *world) {
	client, server := w.pair()
	q := server.receives
	if !w.supported("ArmSolicited", w.can.SolicitedArming, w.server.try(func() error { return q.cq.Arm(verbs.ArmSolicited) })) {
		return
	}
	server.receiveSlots(3)
	requests, _ := w.client.slotSends(2)
	client.perform(requests[0])
	server.received(0, slot)
	q.sleeps(0)
	requests[1].Flags |= verbs.Solicited
	client.perform(requests[1])
	q.wakes(1)
	server.received(1, slot)

	q.arm(verbs.ArmSolicited)
	w.server.mustCall("Fail", server.qp.Fail)
	q.wakes(2)
	q.ends(2, verbs.StatusFlushed)
}

// unpolled leaves count receive completions in the server's CQ.
func (w *world) unpolled(client, server *endpoint, count int) {
	w.Helper()
	server.receiveSlots(count)
	requests, _ := w.client.slotSends(count)
	for _, r := range requests {
		client.perform(r)
	}
	// A Read is served only after the messages before it.
	client.perform(remote(verbs.OpRead, w.client.blank(8).whole(), w.server.register(make([]byte, 8), readWrite), 0))
	w.server.pause()
}

func pollFillsItsBatch(w *world) {
	client, server := w.pair()
	w.unpolled(client, server, 30)
	next := uint64(0)
	for _, step := range []struct{ room, want int }{{0, 0}, {1, 1}, {20, 20}, {300, 9}, {1, 0}} {
		batch := make([]verbs.Completion, step.room)
		got := get(w.server, "Poll", func() (int, error) { return server.receives.cq.Poll(batch) })
		w.require(got == step.want, "Poll with room for %d gave %d, want %d", step.room, got, step.want)
		for _, c := range batch[:got] {
			w.require(c.ID == next, "got completion %+v, want that of request %d", c, next)
			next++
		}
	}
}

func (e *endpoint) receivedSlots(count int) {
	e.w.Helper()
	for i := range uint64(count) {
		e.received(i, slot)
	}
}

func moderationLosesNoWakeUp(w *world) {
	client, server := w.pair()
	q := server.receives
	if !w.supported("Moderate", w.can.CQModeration, w.server.try(func() error { return q.cq.Moderate(4, 2*time.Millisecond) })) {
		return
	}
	// First the period runs out, then the count is reached.
	for round, count := range []int{1, 4} {
		server.receiveSlots(count)
		requests, _ := w.client.slotSends(count)
		q.arm(verbs.ArmAny)
		client.post(requests...)
		q.wakes(round + 1)
		server.receivedSlots(count)
		q.sleeps(round + 1)
	}
}

func completionVectors(w *world) {
	for _, vector := range []int{0, w.limits.CompletionVectors - 1} {
		q := w.server.newCQ(verbs.CQConfig{Depth: 8, Vector: vector})
		client, server := w.pairOf(shape{}, shape{receives: q}, terms(nil))
		q.arm(verbs.ArmAny)
		w.carries(client, server, 8)
		q.wakes(1)
	}
	cq, err := tryResult(w.server, "CreateCQ", func(result func(verbs.CQ, error)) {
		w.server.device.CreateCQ(verbs.CQConfig{Depth: 8, Vector: w.limits.CompletionVectors, Notify: func() {}}, result)
	})
	if err == nil {
		w.server.own(stageCQ, "CQ.Close", cq.Close)
		w.Fatalf("created a CQ on vector %d of %[1]d", w.limits.CompletionVectors)
	}
}

func cqSharedByBothQueues(w *world) {
	q := w.client.newCQ(verbs.CQConfig{Depth: 128})
	for range 2 {
		w.works(w.pairOf(shape{sends: q, receives: q}, shape{}, terms(nil)))
	}
	q.staysEmpty()
}
