package iwarp

import (
	"time"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

var errOverrun = &verbs.DeviceError{Device: "iwarp0", Event: verbs.CQError}

type completionQueue struct {
	stack   *stack
	entries fifo.Queue[completion]
	depth   int
	users   int
	notify  func()
	mode    verbs.ArmMode

	armed, overrun, closed bool
}

// completion gives back slots of a work queue when it is polled.
type completion struct {
	verbs.Completion
	used  *int
	slots int
}

func (cq *completionQueue) Depth() int { return cq.depth }

func (cq *completionQueue) Poll(batch []verbs.Completion) (int, error) {
	n := min(len(batch), cq.entries.Len())
	if n == 0 && cq.overrun {
		return 0, errOverrun
	}
	for i := range n {
		entry := cq.entries.Pop()
		batch[i] = entry.Completion
		*entry.used -= entry.slots
	}
	return n, nil
}

func (cq *completionQueue) Arm(mode verbs.ArmMode) error {
	// A request for any completion is not narrowed by a later one.
	if !cq.armed || mode == verbs.ArmAny {
		cq.armed, cq.mode = true, mode
	}
	return nil
}

func (*completionQueue) Moderate(int, time.Duration) error { return unsupported("CQ moderation") }

func (cq *completionQueue) Close(result func(error)) { result(cq.destroy()) }

func (cq *completionQueue) destroy() error {
	if cq.users > 0 {
		return busy("CQ", cq.users)
	}
	cq.closed = true
	return nil
}

func (cq *completionQueue) add(entry completion, solicited bool) {
	if cq.overrun {
		return
	}
	if cq.entries.Len() == cq.depth {
		cq.overrun = true
		cq.stack.host.Defer(cq.failUsers)
		return
	}
	cq.entries.Push(entry)
	if cq.armed && (cq.mode == verbs.ArmAny || solicited || entry.Status != verbs.StatusOK) {
		cq.armed = false
		if cq.notify != nil {
			cq.notify()
		}
	}
}

func (cq *completionQueue) failUsers() {
	s := cq.stack
	for _, qp := range s.qps {
		if qp.uses(cq) {
			qp.abort(errOverrun)
		}
	}
	if !cq.closed {
		s.sink.DeviceEvent(verbs.DeviceEvent{Kind: verbs.CQError, Device: &s.device, CQ: cq})
	}
}
