package iwarp

import (
	"fmt"
	"io"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/mpa"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/rdmap"
)

// inbound is the receiving half of a connection. It places bytes as they come,
// so that between reads it holds no more than a header.
type inbound struct {
	// head gathers a header, and after it the payload of a Read Request or a
	// Terminate. Once the header is whole the FPDU is open.
	head     [rdmap.UntaggedSize + rdmap.MaxTerminate]byte
	headSize int
	open     bool
	rdmap.Header
	// The payload goes to target, from start on.
	target                 []verbs.Segment
	single                 [1]verbs.Segment
	start, placed, trailer int

	// unchecked holds part of an FPDU whose CRC must be seen before it is used.
	unchecked []byte

	// receive is taken by the Send under way, of which received bytes have come.
	// Of the oldest Read, fetched bytes have.
	receive           *work
	received, fetched int
	// The numbers of the last whole messages.
	sendMSN, readMSN uint32

	allowance int
	// starved means that reading waits for the SRQ.
	limited, starved bool
	// started is set by the first whole FPDU, which may be the ready-to-receive
	// message that sendRTR or readRTR announces.
	started, sendRTR, readRTR bool
	// bulky guesses from the last FPDU that the next is worth placing directly.
	bulky bool
}

var errTorn = fmt.Errorf("the peer closed the connection in the middle of a frame: %w", io.ErrUnexpectedEOF)

// receive reads what the socket has, within a budget.
func (q *streamQP) receive() {
	in, s := &q.in, q.stack
	if q.mustWait() {
		return
	}
	// The target may have been revoked since the last read.
	if in.open && in.placed < in.Payload {
		fault := q.findTarget()
		if fault != rdmap.None {
			q.refuse(fault)
			return
		}
	}
	for range readBudget {
		inbox, direct := s.inbox, 0
		if in.bulky {
			inbox = inbox[:peekSize]
			if in.open {
				direct = in.Payload - in.placed
			}
		}
		s.pieces = append(appendRange(s.pieces[:0], in.target, in.start+in.placed, direct), inbox)
		n, errno := s.vector.Read(q.id.fd, s.pieces)
		clear(s.pieces)
		if n == 0 {
			q.readFailed(errno)
			return
		}
		q.id.watch.Favour()
		q.received += uint64(n)
		in.placed += min(n, direct)
		q.feed(inbox[:max(0, n-direct)])
		if n < direct+len(inbox) || len(inbox) > peekSize && !in.bulky || q.state != verbs.QPReady {
			return
		}
	}
}

func (q *streamQP) readFailed(errno syscall.Errno) {
	if errno == 0 {
		errno = q.out.broken
	}
	switch {
	case errno == syscall.EAGAIN:
	case errno == syscall.EFAULT && q.in.open:
		q.targetFaulted()
	case errno != 0 && errno != syscall.ECONNRESET && errno != syscall.EPIPE:
		q.id.lost(fmt.Errorf("the TCP connection failed: %w", errno))
	case q.in.headSize > 0 || len(q.in.unchecked) > 0:
		q.id.lost(errTorn)
	default:
		// A peer that closes with input unread resets the connection.
		q.id.lost(nil)
	}
}

// feed takes the next bytes of the stream.
func (q *streamQP) feed(b []byte) {
	if !q.crc {
		q.parse(b)
		return
	}
	in := &q.in
	for len(b) > 0 && q.state == verbs.QPReady {
		if in.unchecked == nil {
			if len(b) >= mpa.LengthSize && len(b) >= mpa.Size(b) {
				size := mpa.Size(b)
				q.parseChecked(b[:size])
				b = b[size:]
				continue
			}
			in.unchecked = q.stack.spare.buffer()
		}
		size := mpa.LengthSize
		if len(in.unchecked) >= size {
			size = mpa.Size(in.unchecked)
		}
		n := min(len(b), size-len(in.unchecked))
		in.unchecked, b = append(in.unchecked, b[:n]...), b[n:]
		if size > mpa.LengthSize && len(in.unchecked) == size {
			fpdu := in.unchecked
			in.unchecked = nil
			q.parseChecked(fpdu)
			q.stack.spare.recycleBuffer(&fpdu)
		}
	}
}

func (q *streamQP) parseChecked(fpdu []byte) {
	if mpa.Intact(fpdu) {
		q.parse(fpdu)
	} else {
		q.refuse(rdmap.BadCRC)
	}
}

func (q *streamQP) parse(b []byte) {
	in := &q.in
	for len(b) > 0 && q.state == verbs.QPReady {
		if !in.open {
			b = in.gatherHeader(b)
			if !in.open {
				return
			}
			fault := q.begin()
			if fault != rdmap.None {
				q.refuse(fault)
				return
			}
		}
		n := min(len(b), in.Payload-in.placed)
		if !scatter(b[:n], in.target, in.start+in.placed) {
			q.targetFaulted()
			return
		}
		in.placed += n
		skipped := min(len(b)-n, in.trailer)
		b = b[n+skipped:]
		in.trailer -= skipped
		if in.trailer > 0 {
			return
		}
		fault := q.finish()
		if fault != rdmap.None {
			q.refuse(fault)
			return
		}
		in.open, in.headSize, in.single[0].Bytes = false, 0, nil
	}
}

// gatherHeader takes header bytes from b, and returns the rest.
func (in *inbound) gatherHeader(b []byte) []byte {
	// Copying past the header is harmless, and saves waiting for its size.
	had := in.headSize
	in.headSize += copy(in.head[had:rdmap.UntaggedSize], b)
	if in.headSize < rdmap.PrefixSize {
		return nil
	}
	size := rdmap.HeaderSize(in.head[:])
	if in.headSize < size {
		return nil
	}
	in.headSize, in.open = size, true
	return b[size-had:]
}
