package suite

import (
	"slices"

	"github.com/rdmareactor/rdmareactor/verbs"
)

var sendCases = []Case{
	{"MessagesOfManySizes", messagesOfManySizes},
	{"ZeroLength", zeroLength},
	{"InlineIsCopied", inlineIsCopied},
	{"GathersAndScatters", gathersAndScatters},
	{"BatchKeepsItsOrder", batchKeepsItsOrder},
	{"SelectiveSignalling", selectiveSignalling},
	{"FullQueue", fullSendQueue},
	{"BatchStopsAtABadRequest", batchStopsAtABadRequest},
	{"Immediate", sendImmediate},
}

func messagesOfManySizes(w *world) {
	client, server := w.pair()
	mtu := client.path().MTU
	for _, size := range []int{1, 3, mtu - 1, mtu, mtu + 1, 65537, 300_001} {
		size = min(size, w.limits.MessageSize)
		w.carries(client, server, size)
		w.carries(server, client, size)
	}
}

func zeroLength(w *world) {
	client, server := w.pair()
	sink := server.receiveSlots(1)
	server.receive(1, nil)
	for id := range uint64(2) {
		client.perform(send(id, nil))
		server.received(id, 0)
	}
	w.wantBytes("the buffer of an empty message", sink.contents(), make([]byte, slot))
	target := w.server.register(pattern(8, 1), readWrite)
	client.perform(remote(verbs.OpWrite, nil, target, 0))
	w.works(client, server)
	w.wantBytes("the target of an empty Write", target.contents(), pattern(8, 1))
}

func inlineIsCopied(w *world) {
	client, server := w.pair()
	size := client.sizes.Inline
	sink := w.server.blank(size + 1)
	server.receive(1, sink.whole())
	unregistered := pattern(size, 1)
	r := send(1, []verbs.Segment{{Bytes: unregistered[:size/2]}, {Bytes: unregistered[size/2:]}})
	r.Flags |= verbs.Inline
	if client.sizes.SendSegments == 1 {
		r.Segments = []verbs.Segment{{Bytes: unregistered}}
	}
	w.client.must("PostSend", func() error {
		defer clear(unregistered)
		_, err := postSend(client.qp, []verbs.SendRequest{r})
		return err
	})
	client.completes(r)
	server.received(1, size)
	w.wantBytes("the inline message", sink.contents()[:size], pattern(size, 1))

	// Devices may round the limit up without saying so.
	r.Segments = []verbs.Segment{{Bytes: make([]byte, size+4096)}}
	taken, err := client.offer(r)
	w.require(taken == 0 && err != nil, "took an inline request far above the limit of %d", size)
	w.works(client, server)
}

func gathersAndScatters(w *world) {
	client, server := w.pair()
	w.require(min(client.sizes.SendSegments, server.sizes.ReceiveSegments) >= min(3, w.limits.Segments), "granted %+v", client.sizes)
	source, sink := w.client.register(pattern(9000, 1), 0), w.server.blank(9000)
	from := slices.Concat(source.span(5000, 3001), source.span(7, 1), source.span(100, 1500))[:min(3, w.limits.Segments)]
	into := slices.Concat(sink.span(5900, 3010), sink.span(1, 13), sink.span(200, 4000))[:len(from)]
	var message []byte
	for _, s := range from {
		message = append(message, s.Bytes...)
	}
	server.receive(1, into)
	client.perform(send(1, from))
	server.received(1, len(message))
	want := make([]byte, len(sink.mem))
	for _, s := range into {
		offset := cap(sink.mem) - cap(s.Bytes)
		message = message[copy(want[offset:offset+len(s.Bytes)], message):]
	}
	w.wantBytes("the scattered message", sink.contents(), want)
}

func batchKeepsItsOrder(w *world) {
	client, server := w.pair()
	count := min(client.sizes.SendDepth, server.sizes.ReceiveDepth, 32)
	requests, source := w.client.slotSends(count)
	sink := server.receiveSlots(count)
	client.post(requests...)
	for _, r := range requests {
		client.completes(r)
		server.received(r.ID, slot)
	}
	w.wantBytes("the messages", sink.contents(), source.mem)
}

func selectiveSignalling(w *world) {
	client, server := w.pairOf(shape{sizes: verbs.QPSizes{SendDepth: 4, ReceiveDepth: 1, SendSegments: 1, ReceiveSegments: 1}}, shape{}, terms(nil))
	depth := min(client.sizes.SendDepth, server.sizes.ReceiveDepth)
	requests, _ := w.client.slotSends(depth)
	for i := range depth - 1 {
		requests[i].Flags = 0
	}
	// Each round fills the queue, so one completion must free every slot.
	for range 3 {
		server.receiveSlots(depth)
		client.post(requests...)
		client.completes(requests[depth-1])
		for _, r := range requests {
			server.received(r.ID, slot)
		}
	}
	client.sends.staysEmpty()
}

func fullSendQueue(w *world) {
	client, server := w.pairOf(shape{sizes: verbs.QPSizes{SendDepth: 4, ReceiveDepth: 1, SendSegments: 1, ReceiveSegments: 1}}, shape{}, terms(nil))
	source, target := w.client.register(pattern(8, 1), 0), w.server.register(make([]byte, 8), readWrite)
	requests := make([]verbs.SendRequest, 4*client.sizes.SendDepth)
	for i := range requests {
		requests[i] = remote(verbs.OpWrite, source.whole(), target, 0)
		requests[i].ID = uint64(i)
	}
	taken, err := client.offer(requests...)
	w.wantError("overfilling the send queue", err, verbs.ErrQueueFull)
	w.require(taken >= client.sizes.SendDepth, "a queue of depth %d took %d", client.sizes.SendDepth, taken)
	for _, r := range requests[:taken] {
		client.completes(r)
	}
	w.works(client, server)
}

func batchStopsAtABadRequest(w *world) {
	client, server := w.pair()
	requests, source := w.client.slotSends(3)
	requests[1].Segments = slices.Repeat(source.span(0, 1), max(client.sizes.SendSegments, w.limits.Segments)+1)
	server.receiveSlots(1)
	taken, err := client.offer(requests...)
	w.require(taken == 1 && err != nil, "the second request has too many segments, yet %d were taken, with the error %v", taken, err)
	client.completes(requests[0])
	server.received(0, slot)
	w.works(client, server)
}

func sendImmediate(w *world) {
	client, server := w.pair()
	sink := server.receiveSlots(1)
	requests, source := w.client.slotSends(1)
	r := requests[0]
	r.Op, r.Immediate = verbs.OpSendImmediate, 0x01020304
	if !client.posts("OpSendImmediate", w.can.Immediate, r) {
		return
	}
	client.completes(r)
	c := server.received(0, slot)
	w.require(c.Flags == verbs.HasImmediate && c.Value == r.Immediate, "got %+v, want immediate data %#x", c, r.Immediate)
	w.wantBytes("the message", sink.contents(), source.mem)
}
