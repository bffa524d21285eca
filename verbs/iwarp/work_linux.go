package iwarp

import (
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/mpa"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/rdmap"
)

// work is a posted request, a posted receive or a Read that the peer asked for.
// Queues are lists of them, drawn from the stack, so that an empty queue holds
// no memory however deep it has been.
type work struct {
	next *work
	task
	segments []verbs.Segment
	first    [1]verbs.Segment
	// These are kept for the next use.
	inline  []byte
	binding *verbs.Binding
}

// task is the part of a work that each use starts afresh.
type task struct {
	id   uint64
	size int
	// addr and key name the memory at the responder.
	addr uint64
	key  uint32
	msn  uint32
	// sinkAddr and sinkKey are where the peer wants its Read to go.
	sinkAddr uint64
	sinkKey  uint32
	// fault is why the peer's Read cannot go on.
	fault rdmap.Fault
	to    *address
	op    verbs.Opcode
	flags verbs.SendFlags
	// status is set once the work is known to fail.
	status verbs.Status
	// done marks a Read that was answered, or a local request carried out.
	done bool
}

func (w *work) setSegments(segments []verbs.Segment) {
	if len(segments) == 1 {
		w.segments = append(w.segments, segments[0])
		return
	}
	w.segments = append(w.segments, segments...)
}

// failure is the status of a work that will not finish.
func (w *work) failure() verbs.Status {
	if w.status != verbs.StatusOK {
		return w.status
	}
	return verbs.StatusFlushed
}

type workList struct {
	head, tail *work
	len        int
}

func (l *workList) push(w *work) {
	if l.head == nil {
		l.head = w
	} else {
		l.tail.next = w
	}
	l.tail = w
	l.len++
}

func (l *workList) pushFront(w *work) {
	if l.head == nil {
		l.tail = w
	}
	w.next, l.head = l.head, w
	l.len++
}

func (l *workList) pop() *work {
	w := l.head
	l.head = w.next
	if l.head == nil {
		l.tail = nil
	}
	l.len--
	return w
}

// spares is what a stack keeps so that messages allocate nothing.
type spares struct {
	works   *work
	count   int
	buffers [][]byte
}

func (s *spares) work() *work {
	w := s.works
	if w == nil {
		w = new(work)
		w.segments = w.first[:0]
		return w
	}
	s.works, w.next = w.next, nil
	s.count--
	return w
}

func (s *spares) recycle(w *work) {
	if s.count == spareWork {
		return
	}
	for i := range w.segments {
		w.segments[i].Bytes = nil
	}
	if w.op == verbs.OpBind {
		*w.binding = verbs.Binding{}
	}
	w.task, w.segments, w.first[0].Bytes = task{}, w.segments[:0], nil
	w.next, s.works = s.works, w
	s.count++
}

func (s *spares) recycleAll(l *workList) {
	for l.head != nil {
		s.recycle(l.pop())
	}
}

// buffer returns an empty buffer with room for any FPDU.
func (s *spares) buffer() []byte {
	last := len(s.buffers) - 1
	if last < 0 {
		return make([]byte, 0, mpa.MaxFPDU)
	}
	b := s.buffers[last]
	s.buffers[last], s.buffers = nil, s.buffers[:last]
	return b
}

func (s *spares) recycleBuffer(b *[]byte) {
	if cap(*b) >= mpa.MaxFPDU && len(s.buffers) < spareBuffers {
		s.buffers = append(s.buffers, (*b)[:0])
	}
	*b = nil
}
