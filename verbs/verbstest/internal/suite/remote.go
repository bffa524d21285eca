package suite

import (
	"encoding/binary"
	"slices"

	"github.com/rdmareactor/rdmareactor/verbs"
)

var remoteCases = []Case{
	{"WriteLandsAtItsOffset", writeLandsAtItsOffset},
	{"RelaxedWriteLandsBeforeTheNextMessage", relaxedWriteLandsBeforeTheNextMessage},
	{"ReadTakesFromItsOffset", readTakesFromItsOffset},
	{"SegmentedReadAndWrite", segmentedReadAndWrite},
	{"ReadsBeyondTheDepthWait", readsBeyondTheDepthWait},
	{"FenceWaitsForReads", fenceWaitsForReads},
	{"WriteImmediate", writeImmediate},
	{"Atomics", atomics},
}

const remoteSize = 200_000

var remoteSpans = []struct{ offset, length int }{{0, 1}, {remoteSize - 1, 1}, {4093, 7}, {10_001, 150_000}, {0, remoteSize}}

func writeLandsAtItsOffset(w *world) {
	client, server := w.pair()
	source, target := w.client.register(pattern(remoteSize+9, 1), 0), w.server.register(make([]byte, remoteSize), readWrite)
	want := make([]byte, remoteSize)
	for _, s := range remoteSpans {
		client.perform(remote(verbs.OpWrite, source.span(9, s.length), target, s.offset))
		w.carries(client, server, 1)
		copy(want[s.offset:], source.mem[9:9+s.length])
		w.wantBytes("the target", target.contents(), want)
	}
}

func relaxedWriteLandsBeforeTheNextMessage(w *world) {
	client, server := w.pair()
	source := w.client.register(pattern(remoteSize, 1), verbs.RelaxedOrdering)
	target := w.server.register(make([]byte, remoteSize), readWrite|verbs.RelaxedOrdering)
	client.perform(remote(verbs.OpWrite, source.whole(), target, 0))
	w.carries(client, server, 1)
	w.wantBytes("the target", target.contents(), source.mem)
}

func readTakesFromItsOffset(w *world) {
	client, server := w.pair()
	w.carries(client, server, 1)
	for _, ends := range [][2]*endpoint{{client, server}, {server, client}} {
		reader, owner := ends[0], ends[1]
		source, sink := owner.n.register(pattern(remoteSize, 1), verbs.RemoteRead), reader.n.blank(remoteSize+9)
		want := make([]byte, len(sink.mem))
		for _, s := range remoteSpans {
			reader.perform(remote(verbs.OpRead, sink.span(5, s.length), source, s.offset))
			copy(want[5:], source.mem[s.offset:s.offset+s.length])
			w.wantBytes("the sink", sink.contents(), want)
		}
	}
	server.receives.staysEmpty()
}

func segmentedReadAndWrite(w *world) {
	client, _ := w.pair()
	source, sink := w.client.register(pattern(3000, 1), 0), w.client.blank(3000)
	target := w.server.register(make([]byte, 3000), readWrite)
	// backwards covers a region in pieces, the last one first.
	backwards := func(r *region, pieces int) (segments []verbs.Segment, joined func([]byte) []byte) {
		size := len(r.mem) / pieces
		for i := pieces - 1; i >= 0; i-- {
			segments = append(segments, r.span(i*size, size)...)
		}
		return segments, func(mem []byte) []byte {
			chunks := slices.Collect(slices.Chunk(mem, size))
			slices.Reverse(chunks)
			return slices.Concat(chunks...)
		}
	}
	from, gathered := backwards(source, min(3, w.limits.Segments))
	into, scattered := backwards(sink, min(3, w.limits.ReadSegments))
	write, readBack := remote(verbs.OpWrite, from, target, 0), remote(verbs.OpRead, into, target, 0)
	client.post(write, readBack)
	client.completes(write)
	client.completes(readBack)
	w.wantBytes("the target", target.contents(), gathered(source.mem))
	w.wantBytes("the sink", scattered(sink.contents()), gathered(source.mem))
}

func readsBeyondTheDepthWait(w *world) {
	const count, size = 12, 3000
	p := terms(nil)
	p.InitiatorDepth, p.ResponderResources = 2, 2
	client, server := w.pairOf(shape{}, shape{}, p)
	source, sink := w.server.register(pattern(count*size, 1), verbs.RemoteRead), w.client.blank(count*size)
	var requests []verbs.SendRequest
	for i := range count {
		requests = append(requests, remote(verbs.OpRead, sink.span(i*size, size), source, i*size))
	}
	// The Send must not complete ahead of them.
	requests = append(requests, send(0, nil))
	server.receiveSlots(1)
	client.post(requests...)
	for _, r := range requests {
		client.completes(r)
	}
	w.wantBytes("the sink", sink.contents(), source.mem)
}

func fenceWaitsForReads(w *world) {
	const size = 100_000
	client, server := w.pair()
	source, relay, sink := w.server.register(pattern(size, 1), verbs.RemoteRead), w.client.blank(size), w.server.blank(size)
	server.receive(1, sink.whole())
	fetch, forward := remote(verbs.OpRead, relay.whole(), source, 0), send(1, relay.whole())
	fetch.Flags, forward.Flags = 0, verbs.Signalled|verbs.Fence
	client.post(fetch, forward)
	client.completes(forward)
	server.received(1, size)
	w.wantBytes("what the fenced Send forwarded", sink.contents(), source.mem)
}

func writeImmediate(w *world) {
	client, server := w.pair()
	source, target := w.client.register(pattern(5000, 1), 0), w.server.register(make([]byte, 5000), readWrite)
	sink := server.receiveSlots(1)
	r := remote(verbs.OpWriteImmediate, source.whole(), target, 0)
	r.Immediate = 0xa1b2c3d4
	if !client.posts("OpWriteImmediate", w.can.Immediate, r) {
		return
	}
	client.completes(r)
	c := server.receives.succeeds(0, verbs.OpReceiveWrite)
	w.require(c.Flags == verbs.HasImmediate && c.Value == r.Immediate, "got %+v, want immediate data %#x", c, r.Immediate)
	w.wantBytes("the target", target.contents(), source.mem)
	w.wantBytes("the consumed receive", sink.contents(), make([]byte, slot))
}

func atomics(w *world) {
	const start = 0x01020304_ffffffff
	client, _ := w.pair()
	access := readWrite
	if w.can.Atomics {
		access |= verbs.RemoteAtomic
	}
	mem := make([]byte, 32)
	binary.NativeEndian.PutUint64(mem[8:], start)
	target, old := w.server.register(mem, access), w.client.blank(8)
	for _, step := range []struct {
		op                              verbs.Opcode
		operand, compare, before, after uint64
	}{
		{verbs.OpFetchAdd, 2, 0, start, start + 2},
		{verbs.OpCompareSwap, 7, start, start + 2, start + 2},
		{verbs.OpCompareSwap, 7, start + 2, start + 2, 7},
		{verbs.OpFetchAdd, ^uint64(0), 0, 7, 6},
	} {
		r := remote(step.op, old.whole(), target, 8)
		r.Operand, r.Compare = step.operand, step.compare
		if !client.posts("an atomic", w.can.Atomics, r) {
			continue
		}
		client.completes(r)
		want := make([]byte, len(mem))
		binary.NativeEndian.PutUint64(want[8:], step.after)
		w.wantBytes("the old value", old.contents(), binary.NativeEndian.AppendUint64(nil, step.before))
		w.wantBytes("the target", target.contents(), want)
	}
}
