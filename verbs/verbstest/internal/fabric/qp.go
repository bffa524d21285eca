package fabric

import (
	"cmp"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// defaultACKTimeout is that of Linux, about half a second.
	defaultACKTimeout = 17
	// rnrTimer is the code for firstPause.
	rnrTimer   = 12
	endlessRNR = 7
)

var errFailed = fmt.Errorf("the QP has failed: %w", syscall.ENOTCONN)

type qp struct {
	object
	id                *id
	pd                *pd
	number            uint32
	sizes             verbs.QPSizes
	sendCQ, receiveCQ *cq
	srq               *srq
	receives          *receiveQueue
	state             verbs.QPState
	windowsBound      int
	// paired is set if the QP was connected without the connection manager.
	paired *verbs.PairedParams

	// out carries requests and answers; on iWARP it is the ID's own pipe.
	out, back *pipe
	// unfinished holds the send requests, of which the first few have started.
	unfinished     fifo.Queue[*request]
	started, reads int
	// The serials of the last request, and of the last whose slot is free.
	posted, freed  int
	rung, watching bool
	// lastAnswer is when the peer last answered, or was first waited for.
	lastAnswer time.Time
}

func (i *id) CreateQP(p verbs.PD, cfg verbs.QPConfig, result func(verbs.QP, error)) {
	result(i.createQP(p, cfg))
}

func (i *id) createQP(p verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	err := i.expect("CreateQP")
	if err != nil {
		return nil, err
	}
	here := handle{i.stack, i.device}
	q := &qp{object: object{handle: here, kind: "QP"}, id: i}
	q.pd, _ = p.(*pd)
	q.sendCQ, _ = cfg.SendCQ.(*cq)
	q.receiveCQ, _ = cfg.ReceiveCQ.(*cq)
	q.srq, _ = cfg.SRQ.(*srq)
	if i.qp != nil || q.pd == nil || q.sendCQ == nil || q.receiveCQ == nil ||
		slices.ContainsFunc(q.parts(), func(o *object) bool { return o.closed || o.handle != here }) {
		return nil, i.node.fabric.misuse("CreateQP needs an ID without a QP, and an open PD and queues on its device: %w", syscall.EINVAL)
	}
	if q.sendCQ.broken || q.receiveCQ.broken || q.srq != nil && q.srq.broken {
		return nil, fmt.Errorf("a queue of the QP has failed: %w", syscall.EIO)
	}
	s, limits := cfg.Sizes, q.limits
	q.sizes = verbs.QPSizes{
		SendDepth: clamp(s.SendDepth, limits.QueueDepth), SendSegments: clamp(s.SendSegments, limits.Segments), Inline: min(s.Inline, maxInline),
	}
	if q.srq != nil {
		q.receives = &q.srq.receiveQueue
	} else {
		q.sizes.ReceiveDepth, q.sizes.ReceiveSegments = clamp(s.ReceiveDepth, limits.QueueDepth), clamp(s.ReceiveSegments, limits.Segments)
		q.receives = &receiveQueue{owner: q.pd, depth: q.sizes.ReceiveDepth, segments: q.sizes.ReceiveSegments}
	}
	// The lowest free number is reused at once. The first two are those of a port's management.
	at := 0
	for at < len(q.qps) && q.qps[at].number == uint32(at+2) {
		at++
	}
	q.number, q.qps, i.qp = uint32(at+2), slices.Insert(q.qps, at, q), q
	for _, part := range q.parts() {
		part.users++
	}
	q.open(&q.fabric.Live.QPs)
	return q, nil
}

func (q *qp) parts() []*object {
	parts := []*object{&q.pd.object, &q.sendCQ.object, &q.receiveCQ.object}
	if q.srq != nil {
		parts = append(parts, &q.srq.object)
	}
	return parts
}

func (q *qp) connect() {
	q.state, q.out, q.back = verbs.QPReady, q.id.out, q.id.out
	if !q.node.isIWARP() {
		q.out, q.back = &pipe{from: q.device, to: q.id.out.to}, &pipe{from: q.device, to: q.id.out.to}
	}
}

func (q *qp) Number() uint32       { return q.number }
func (q *qp) Sizes() verbs.QPSizes { return q.sizes }

func (q *qp) Query() (verbs.QPStatus, error) { return q.status(), q.usable("Query") }

func (q *qp) status() verbs.QPStatus {
	s := verbs.QPStatus{State: q.state}
	if q.out == nil {
		return s
	}
	if q.paired != nil {
		p := q.paired
		return verbs.QPStatus{
			State: q.state, InitiatorDepth: p.InitiatorDepth, ResponderResources: p.ResponderResources,
			ACKTimeout: p.ACKTimeout, RetryCount: p.RetryCount, RNRRetryCount: p.RNRRetryCount, RNRTimer: rnrTimer,
		}
	}
	ours, theirs := &q.id.params, &q.id.peer.params
	s.InitiatorDepth, s.ResponderResources = min(ours.InitiatorDepth, theirs.ResponderResources), ours.ResponderResources
	if !q.node.isIWARP() {
		s.ACKTimeout, s.RetryCount = cmp.Or(q.id.options.ACKTimeout, defaultACKTimeout), ours.RetryCount
		s.RNRRetryCount, s.RNRTimer = theirs.RNRRetryCount, rnrTimer
	}
	return s
}

// takesWork refuses work on a failed iWARP QP; others flush it.
func (q *qp) takesWork(call string) error {
	err := q.usable(call)
	if err == nil && q.state == verbs.QPFailed && q.node.isIWARP() {
		return errFailed
	}
	return err
}

func (q *qp) PostReceive(requests []verbs.ReceiveRequest) (int, error) {
	err := q.takesWork("PostReceive")
	if err != nil {
		return 0, err
	}
	if q.srq != nil {
		return 0, q.fabric.misuse("PostReceive on a QP that has an SRQ: %w", syscall.EINVAL)
	}
	defer q.flushIfFailed()
	return q.receives.post(requests)
}

func (q *qp) Fail(result func(error)) { result(q.failOnRequest()) }

func (q *qp) failOnRequest() error {
	err := q.usable("Fail")
	if err == nil {
		q.fail()
	}
	return err
}

func (q *qp) failWith(kind verbs.DeviceEventKind) {
	if q.state != verbs.QPFailed {
		q.raise(verbs.DeviceEvent{Kind: kind, QP: q}, &q.object)
		q.fail()
	}
}

func (q *qp) fail() {
	if q.state == verbs.QPFailed {
		return
	}
	q.state = verbs.QPFailed
	q.flushIfFailed()
	if q.srq != nil && q.can.LastWQE {
		q.raise(verbs.DeviceEvent{Kind: verbs.QPLastWQE, QP: q}, &q.object)
	}
	if q.node.isIWARP() {
		q.id.closeStream()
	}
}

// flushIfFailed takes its time, except on iWARP.
func (q *qp) flushIfFailed() {
	if q.state == verbs.QPFailed && q.node.isIWARP() {
		q.flush()
	} else if q.state == verbs.QPFailed {
		q.fabric.soon(q.flush)
	}
}

func (q *qp) flush() {
	if q.closed || q.gone {
		return
	}
	for q.unfinished.Len() > 0 {
		q.report(q.takeOldest(), verbs.StatusFlushed)
	}
	for q.srq == nil && q.receives.posted.Len() > 0 {
		q.receiveCQ.add(completion{Completion: verbs.Completion{ID: q.receives.take().ID, Status: verbs.StatusFlushed}, qp: q}, false)
	}
}

func (q *qp) destroy() {
	if q.windowsBound > 0 {
		_ = q.fabric.misuse("a QP was destroyed while %d windows were bound through it", q.windowsBound)
	}
	q.state = verbs.QPFailed
	for q.unfinished.Len() > 0 {
		q.takeOldest()
	}
	if q.srq == nil {
		q.receives.discard()
	}
	if !q.node.isIWARP() {
		q.sendCQ.purge(q)
		q.receiveCQ.purge(q)
	}
	for _, part := range q.parts() {
		part.users--
	}
	q.qps = without(q.qps, q)
	_ = q.close(&q.fabric.Live.QPs) // A QP has no users, and its ID closes it once.
}
