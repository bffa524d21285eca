package iwarp

import (
	"math/bits"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/mpa"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/rdmap"
)

// streamQP is a reliable QP: RDMAP over its ID's TCP socket.
type streamQP struct {
	queues
	id  *streamID
	in  inbound
	out outbound
	// ird bounds the peer's Reads, and ord our own.
	ird, ord uint16
	crc      bool
	// These count bytes, and outlive the socket.
	received, acknowledged uint64
}

// Reliable QP numbers have this bit, which keeps them apart from those that
// datagram QPs make of their ports.
const reliableQP = 1 << 23

func (s *stack) nextQPNumber() uint32 {
	for {
		s.lastQP++
		number := reliableQP | s.lastQP%reliableQP
		if s.qps[number] == nil {
			return number
		}
	}
}

// start readies the QP once the handshake has settled its terms.
func (q *streamQP) start(crc bool) {
	q.state, q.crc = verbs.QPReady, crc
	// A Read that serves as the ready-to-receive message is answered first.
	q.out.turn = turnSize
	if !crc {
		return
	}
	// siw misreads a CRC that TCP has split, so FPDUs must then fit segments.
	const minSegment = 536
	mss, _ := unix.GetsockoptInt(int(q.id.fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG)
	q.out.segmentSize = clamp(mss, minSegment, maxPayload)
}

// readsAllowed rounds up to a power of two, as devices do and siw relies on.
func (q *streamQP) readsAllowed() int {
	if q.ird == 0 {
		return 0
	}
	return 1 << bits.Len16(q.ird-1)
}

func (q *streamQP) Query() (verbs.QPStatus, error) {
	return verbs.QPStatus{State: q.state, InitiatorDepth: int(q.ord), ResponderResources: int(q.ird)}, nil
}

func (q *streamQP) AllowReceives(n int) {
	q.in.limited = true
	q.in.allowance += n
}

// BytesReceived implements [verbs.ProgressReporter].
func (q *streamQP) BytesReceived() uint64 { return q.received }

// BytesAcknowledged implements [verbs.ProgressReporter].
func (q *streamQP) BytesAcknowledged() uint64 {
	// Without a socket the count stays as it was.
	info, err := unix.GetsockoptTCPInfo(int(q.id.fd), unix.IPPROTO_TCP, unix.TCP_INFO)
	if err == nil {
		q.acknowledged = max(q.acknowledged, info.Bytes_acked)
	}
	return q.acknowledged
}

func (q *streamQP) PostSend(requests []verbs.SendRequest) (int, error) {
	return q.postEach(requests, q.post)
}

func (q *streamQP) post(r *verbs.SendRequest) error {
	err := q.check(r)
	if err != nil {
		return err
	}
	w, err := q.enqueue(r)
	if err != nil {
		return err
	}
	w.key, w.addr = r.Key, r.RemoteAddr
	switch r.Op {
	case verbs.OpSend, verbs.OpSendInvalidate:
		q.out.sendMSN++
		w.msn = q.out.sendMSN
	case verbs.OpRead:
		q.out.readMSN++
		w.msn = q.out.readMSN
	case verbs.OpBind:
		if w.binding == nil {
			w.binding = new(verbs.Binding)
		}
		*w.binding = *r.Bind
	default:
	}
	if q.out.request == nil && q.state == verbs.QPReady {
		q.out.request = w
	}
	return nil
}

func (q *streamQP) check(r *verbs.SendRequest) error {
	switch r.Op {
	case verbs.OpSend, verbs.OpSendInvalidate, verbs.OpWrite, verbs.OpInvalidate:
	case verbs.OpRead:
		if r.Flags&verbs.Inline != 0 {
			return invalid("a Read cannot be inline")
		}
		if q.ord == 0 && q.state == verbs.QPReady {
			return invalid("the connection allows no Reads; it needs an InitiatorDepth here and ResponderResources at the peer")
		}
	case verbs.OpBind:
		if r.Bind == nil {
			return invalid("OpBind needs a Binding")
		}
	case verbs.OpSendImmediate, verbs.OpWriteImmediate:
		return unsupported("immediate data")
	case verbs.OpFetchAdd, verbs.OpCompareSwap:
		return unsupported("atomics")
	default:
		return invalid("opcode %d is not a request", r.Op)
	}
	return nil
}

func (q *streamQP) abort(cause error) {
	if q.id.connecting() || q.id.connected() {
		q.id.end(cause)
	} else {
		q.stop()
	}
}

// stop lets go of all memory that the QP was using, and flushes it.
func (q *streamQP) stop() {
	w := q.in.receive
	if w != nil {
		q.completeReceive(w, verbs.Completion{Status: w.failure()}, false)
	}
	spare := &q.stack.spare
	spare.recycleAll(&q.out.responses)
	spare.recycleBuffer(&q.in.unchecked)
	spare.recycleBuffer(&q.out.spill)
	q.in, q.out = inbound{}, outbound{}
	q.flush()
}

// finalBytes returns what must still be written before the socket closes.
func (q *streamQP) finalBytes() []byte {
	last := q.out.spill
	q.out.spill = nil
	if q.out.owesEmptyWrite && !q.out.started {
		// A close ahead of the ready-to-receive message can crash a siw peer.
		last = mpa.Finish(emptyWrite.Append(last), len(last), q.crc)
	}
	return last
}

// emptyWrite is the ready-to-receive message. It takes no receive and no
// sequence number. Its STag is not zero, which some devices treat specially.
var emptyWrite = rdmap.Header{Op: rdmap.OpWrite, STag: 1, Last: true}
