package iwarp

import (
	"os"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/mpa"
)

// sharing is how a listener hands over the clients that know only TCP.
type sharing struct {
	silence time.Duration
	take    func(*os.File)
}

// sorting is the state of an arrival whose first bytes have yet to show what it is.
type sorting struct {
	*sharing
	// seen counts its bytes, which all match the start of a request.
	seen int
}

// SharePort implements tcpport.PortSharer.
func (id *streamID) SharePort(silence time.Duration, take func(*os.File)) {
	id.sorting = &sorting{sharing: &sharing{silence, take}}
}

// beginSorting is for an ID that has just arrived at a listener.
func (id *streamID) beginSorting() {
	parent := id.listener.id.sorting
	if parent != nil {
		id.sorting = &sorting{sharing: parent.sharing}
	}
}

// sort looks at an arrival's first bytes, and reports whether a request is to be read.
func (id *streamID) sort() (isRequest bool) {
	s := id.sorting
	if s == nil {
		return true
	}
	first := id.stack.inbox[:len(mpa.Request)]
	n, errno := id.fd.Peek(first)
	switch {
	case errno == syscall.EAGAIN:
	case errno != 0 || n == 0:
		// Such a visit is a health check's, and nothing to report.
		id.drop()
	case n == s.seen || string(first[:n]) != string(mpa.Request[:n]):
		// Without more bytes, only the client's end can have woken us.
		id.handOver()
	case n < len(first):
		// Bytes that stay in the socket would wake the loop without end.
		s.seen = n
		id.fd.WakeAt(n + 1)
	default:
		id.endSorting()
		return true
	}
	return false
}

func (id *streamID) endSorting() {
	if id.sorting.seen > 0 {
		id.fd.WakeAt(1)
	}
	id.sorting = nil
}

// awaitRequest bounds the time of an arrival.
func (id *streamID) awaitRequest() {
	if id.sorting == nil || id.sorting.silence == 0 {
		id.setTimer(handshakeTimeout, func() { id.dropFor(errNoRequest) })
		return
	}
	id.setTimer(id.sorting.silence, func() {
		// A loop that was held up may not have seen the request yet.
		if id.sorting == nil || id.sorting.seen == 0 {
			id.readRequest()
		}
		switch {
		case id.state != arriving:
		case id.sorting == nil:
			id.awaitRequest()
		default:
			id.handOver()
		}
		id.stack.deliver()
	})
}

func (id *streamID) handOver() {
	take := id.sorting.take
	id.endSorting()
	id.leaveBacklog(closed)
	fd := id.takeSocket()
	// Zero is the system's own setting.
	fd.LimitUnsent(0)
	take(os.NewFile(uintptr(fd), "tcp"))
}
