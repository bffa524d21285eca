//go:build linux

package iwarp

import (
	"bytes"
	"fmt"
	"log/slog"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/mpa"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/rdmap"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/sock"
)

// stepper is a host that does only what its caller steps it through, so that a
// test decides where the stream is split.
type stepper struct {
	verbs.Host
	deferred []func()
	log      []string
}

func (h *stepper) Watch(int, verbs.Readiness, func(verbs.Readiness)) (verbs.Watch, error) {
	return h, nil
}
func (h *stepper) NewTimer(func()) verbs.Timer { return h }
func (h *stepper) Defer(fn func())             { h.deferred = append(h.deferred, fn) }
func (*stepper) Logger() *slog.Logger          { return slog.Default() }
func (*stepper) Favour()                       {}
func (*stepper) Want(verbs.Readiness) error    { return nil }
func (*stepper) Reset(time.Duration)           {}
func (*stepper) Stop()                         {}
func (*stepper) DeviceEvent(verbs.DeviceEvent) {}
func (h *stepper) CMEvent(e verbs.Event)       { h.log = append(h.log, e.Err().Error()) }

func (h *stepper) settle() {
	for ; len(h.deferred) > 0; h.deferred = h.deferred[1:] {
		h.deferred[0]()
	}
}

// The arena has parts of this size. The odd ones are lent, posted or read into.
const (
	part = 32 << 10

	regionKey, windowKey, localKey = 0x100, 0x200, 0x300
	regionAddr                     = 0x1000
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// outcome is all that a stream did to a connection.
type outcome struct {
	arena       []byte
	completions []verbs.Completion
	events      []string
}

type rig struct {
	host  stepper
	stack *stack
	pd    *domain
}

func newRig() *rig {
	r := &rig{}
	r.stack = must(open(Provider{}, &r.host, &r.host)).(*stack)
	r.pd = &domain{stack: r.stack}
	return r
}

// grant takes a fixed key and address, which a fuzzer can find.
func (r *rig) grant(g grant) *grant {
	g.domain, g.base = r.pd, regionAddr
	r.stack.keys.grants[g.key>>tagBits], r.stack.keys.recent = &g, nil
	return &g
}

// play feeds the chunks to a connection that has two receives and a Read
// outstanding, a writable region and a readable window.
func (r *rig) play(crc bool, chunks [][]byte) outcome {
	s, arena := r.stack, make([]byte, 7*part)
	fds := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0))
	defer unix.Close(fds[1])
	id, cq := s.newStreamID(), must(s.device.createCQ(verbs.CQConfig{Depth: 8}))
	id.fd, id.state, id.watch, s.lastQP, r.host.log = sock.FD(fds[0]), requested, &r.host, 0, nil
	sizes := verbs.QPSizes{SendDepth: 1, ReceiveDepth: 2, SendSegments: 2, ReceiveSegments: 2}
	q := must(id.createQP(r.pd, verbs.QPConfig{SendCQ: cq, ReceiveCQ: cq, Sizes: sizes})).(*streamQP)
	id.state, q.ird, q.ord = established, maxReads, 1
	q.start(crc)

	local := r.grant(grant{key: localKey, mem: arena, access: verbs.LocalWrite})
	r.grant(grant{key: regionKey, mem: arena[part : 2*part], access: remoteRights})
	r.grant(grant{key: windowKey, mem: arena[:part], access: verbs.RemoteRead, isWindow: true, parent: local, qp: q})
	halves := func(from, size int) []verbs.Segment {
		return []verbs.Segment{{Bytes: arena[from : from+3], Key: localKey}, {Bytes: arena[from+3 : from+size], Key: localKey}}
	}
	must(q.PostReceive([]verbs.ReceiveRequest{{ID: 1, Segments: halves(3*part, 16)}, {ID: 2, Segments: halves(3*part+16, part-16)}}))
	must(q.PostSend([]verbs.SendRequest{{ID: 3, Op: verbs.OpRead, Flags: verbs.Signalled, Segments: halves(5*part, 10)}}))
	r.host.settle()

	// Read Requests are answered last, or their number would depend on the splits.
	for _, chunk := range chunks {
		if id.connected() {
			must(unix.Write(fds[1], chunk))
		}
		for id.connected() && must(unix.IoctlGetInt(fds[0], unix.SIOCINQ)) > 0 {
			q.receive()
		}
	}
	r.host.settle()
	q.abort(errFailed)
	r.host.settle()
	completions := make([]verbs.Completion, 8)
	completions = completions[:must(cq.Poll(completions))]
	id.Close(func() {})
	s.Close(func() {})
	r.host.settle()
	return outcome{arena, completions, r.host.log}
}

func (o outcome) equal(other outcome) bool {
	return bytes.Equal(o.arena, other.arena) && slices.Equal(o.completions, other.completions) && slices.Equal(o.events, other.events)
}

func (o outcome) String() string { return fmt.Sprint(o.completions, o.events) }

// conversation has every kind of message, and a Write of the given size.
func conversation(crc bool, write int) (stream []byte) {
	add := func(h rdmap.Header, payload []byte) {
		h.Payload = len(payload)
		stream = mpa.Finish(append(h.Append(stream), payload...), len(stream), crc)
	}
	read := rdmap.ReadRequest{SourceSTag: regionKey, SourceOffset: regionAddr, Size: 9}
	add(emptyWrite, nil)
	add(rdmap.Header{Op: rdmap.OpSendSolicited, MSN: 1}, []byte("first"))
	add(rdmap.Header{Op: rdmap.OpReadResponse, STag: 1<<31 | 1}, []byte("answer"))
	add(rdmap.Header{Op: rdmap.OpSendSolicited, MSN: 1, Offset: 5, Last: true}, []byte(" second"))
	add(rdmap.Header{Op: rdmap.OpReadResponse, STag: 1<<31 | 1, Offset: 6, Last: true}, []byte("ed!!"))
	add(rdmap.Header{Op: rdmap.OpWrite, STag: regionKey, Offset: regionAddr, Last: true}, bytes.Repeat([]byte("w"), write))
	add(rdmap.Header{Op: rdmap.OpReadRequest, MSN: 1, Last: true}, read.Append(nil))
	add(rdmap.Header{Op: rdmap.OpSendInvalidate, STag: windowKey, MSN: 2, Last: true}, []byte("bye"))
	return mpa.Finish(rdmap.Terminate{Fault: rdmap.NoBuffer}.Append(stream), len(stream), crc)
}

func TestStreamMeansTheSameWhereverItIsSplit(t *testing.T) {
	r := newRig()
	for _, crc := range []bool{false, true} {
		for _, write := range []int{5, directLimit + 1} {
			stream := conversation(crc, write)
			want := r.play(crc, [][]byte{stream})
			placed := string(bytes.ReplaceAll(want.arena, []byte{0}, nil))
			if placed[write:] != "first secondbyeanswered!!" || len(want.completions) != 3 || want.completions[2].Value != windowKey {
				t.Fatalf("the whole stream placed %.40q and gave %v", placed, want)
			}
			got := r.play(crc, slices.Collect(slices.Chunk(stream, 1)))
			if !got.equal(want) {
				t.Errorf("byte by byte: got %v, want %v", got, want)
			}
			for at := 1; at < len(stream); at++ {
				if at == 200 {
					at = max(at, len(stream)-150)
				}
				got := r.play(crc, [][]byte{stream[:at], stream[at:]})
				if !got.equal(want) {
					t.Fatalf("split at %d: got %v, want %v", at, got, want)
				}
			}
		}
	}
}

func FuzzReceivePath(f *testing.F) {
	f.Add(conversation(false, 5), false, uint16(6))
	f.Add(conversation(true, 2), true, uint16(0))
	f.Add(conversation(false, directLimit), false, uint16(5000))
	r := newRig()
	f.Fuzz(func(t *testing.T, stream []byte, crc bool, chunk uint16) {
		stream = stream[:min(len(stream), 2*part)]
		whole := r.play(crc, [][]byte{stream})
		for i := 0; i < len(whole.arena); i += 2 * part {
			if bytes.Count(whole.arena[i:i+part], []byte{0}) != part {
				t.Fatalf("part %d was not lent for writing, and changed", i/part)
			}
		}
		if len(whole.completions) != 3 || len(whole.events) != 1 {
			t.Fatalf("three requests and one connection ended as %v", whole)
		}
		split := r.play(crc, slices.Collect(slices.Chunk(stream, int(chunk)+1+len(stream)/256)))
		if !split.equal(whole) {
			t.Fatalf("split it gave %v, and whole %v", split, whole)
		}
	})
}
