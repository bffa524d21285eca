package suite

import (
	"slices"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// stage is a place in the contract's order of closing.
type stage int

const (
	stageWindow stage = iota
	stageID
	stageSRQ
	stageCQ
	stageMemory
	stagePD
	stageStack
	stages
)

// resource is an object that the end of the case closes, unless the case has.
type resource struct {
	n          *node
	what       string
	beginClose func(done func(error))
	closed     bool
}

func (n *node) own(s stage, what string, beginClose func(done func(error))) *resource {
	r := &resource{n: n, what: what, beginClose: beginClose}
	n.owned[s] = append(n.owned[s], r)
	return r
}

func (r *resource) tryClose() error {
	r.n.w.Helper()
	r.closed = true
	err := r.n.tryCall(r.what, r.beginClose)
	r.closed = err == nil
	return err
}

func (r *resource) close() {
	r.n.w.Helper()
	err := r.tryClose()
	r.n.w.require(err == nil, "%s: %s: %v", r.n.name, r.what, err)
}

func (n *node) closeAll() {
	for s := range stages {
		if s == stageSRQ {
			n.closeUnansweredRequests()
		}
		for _, r := range slices.Backward(n.owned[s]) {
			if !r.closed {
				r.close()
			}
		}
	}
}

func (n *node) closeUnansweredRequests() {
	for _, e := range read(n, func() []verbs.Event { return slices.Clone(n.events) }) {
		if e.Kind == verbs.EventConnectRequest {
			n.ownID(e.ID).close()
		}
	}
}

func (n *node) allocPD() verbs.PD {
	n.w.Helper()
	pd := getResult(n, "AllocPD", n.device.AllocPD)
	n.own(stagePD, "PD.Close", pd.Close)
	return pd
}

const (
	remoteRights = verbs.RemoteRead | verbs.RemoteWrite
	readWrite    = verbs.LocalWrite | remoteRights
)

// region is registered memory.
type region struct {
	*resource
	mr                  verbs.MR
	mem                 []byte
	localKey, remoteKey uint32
	addr                uint64
}

func (n *node) register(mem []byte, access verbs.Access) *region {
	n.w.Helper()
	return n.registerIn(n.pd, mem, access)
}

func (n *node) registerIn(pd verbs.PD, mem []byte, access verbs.Access) *region {
	n.w.Helper()
	var failure error
	r, finished, check := &region{mem: mem}, false, n.once("Register")
	n.do(func() {
		pd.Register(mem, access, func(mr verbs.MR, err error) {
			check()
			r.mr, failure, finished = mr, err, true
		})
	})
	n.await("the callback of Register", func() bool { return finished })
	n.w.require(failure == nil, "Register: %v", failure)
	n.do(func() { r.localKey, r.remoteKey, r.addr = r.mr.LocalKey(), r.mr.RemoteKey(), r.mr.Addr() })
	r.resource = n.own(stageMemory, "MR.Close", func(done func(error)) {
		check := n.once("MR.Close")
		r.mr.Close(func(err error) {
			check()
			done(err)
		})
	})
	return r
}

// blank registers zeros that the local device may write.
func (n *node) blank(size int) *region {
	n.w.Helper()
	return n.register(make([]byte, size), n.w.sinkAccess())
}

// sinkAccess is the least that memory needs for a Read to land in it.
func (w *world) sinkAccess() verbs.Access {
	if w.can.ReadNeedsRemoteWrite {
		return verbs.LocalWrite | verbs.RemoteWrite
	}
	return verbs.LocalWrite
}

func (r *region) span(offset, length int) []verbs.Segment {
	return []verbs.Segment{{Bytes: r.mem[offset : offset+length], Key: r.localKey}}
}

func (r *region) whole() []verbs.Segment { return r.span(0, len(r.mem)) }

// contents reads the memory on the loop, where a software device writes it.
func (r *region) contents() []byte { return read(r.n, func() []byte { return slices.Clone(r.mem) }) }

// queue is a CQ with the completions that were polled and not yet examined.
type queue struct {
	*resource
	cq       verbs.CQ
	polled   []verbs.Completion
	notified int
}

func (n *node) newCQ(cfg verbs.CQConfig) *queue {
	n.w.Helper()
	q := &queue{}
	cfg.Notify = func() {
		q.notified++
		n.wake()
	}
	q.cq = getResult(n, "CreateCQ", func(result func(verbs.CQ, error)) { n.device.CreateCQ(cfg, result) })
	q.resource = n.own(stageCQ, "CQ.Close", q.cq.Close)
	return q
}

// poll empties the CQ, on the loop, and returns how many completions wait.
func (q *queue) poll() int {
	var batch [4]verbs.Completion
	for {
		got, err := q.cq.Poll(batch[:])
		if err != nil {
			q.n.complain("Poll: %v", err)
		}
		q.polled = append(q.polled, batch[:got]...)
		if got < len(batch) {
			return len(q.polled)
		}
	}
}

func (q *queue) next() (c verbs.Completion) {
	q.n.w.Helper()
	q.n.await("a completion", func() bool {
		if q.poll() == 0 {
			return false
		}
		c, q.polled = q.polled[0], q.polled[1:]
		return true
	})
	return c
}

func (q *queue) succeeds(id uint64, op verbs.Opcode) verbs.Completion {
	q.n.w.Helper()
	c := q.next()
	q.n.w.require(c.ID == id && c.Status == verbs.StatusOK && c.Op == op,
		"%s: got completion %+v, want success of request %d with opcode %d", q.n.name, c, id, op)
	return c
}

// ends expects a completion with one of the statuses, or with any failure if
// none is given.
func (q *queue) ends(id uint64, statuses ...verbs.Status) verbs.Completion {
	q.n.w.Helper()
	c := q.next()
	fits := slices.Contains(statuses, c.Status) || len(statuses) == 0 && c.Status != verbs.StatusOK
	q.n.w.require(c.ID == id && fits, "%s: got completion %+v, want request %d to fail or end with %q", q.n.name, c, id, statuses)
	return c
}

func (q *queue) staysEmpty() {
	q.n.w.Helper()
	if q.n.within(quietSpell, func() bool { return q.poll() > 0 }) {
		q.n.w.Fatalf("%s: unexpected completion %+v", q.n.name, q.next())
	}
}

// sharedQueue is an SRQ.
type sharedQueue struct {
	*resource
	srq verbs.SRQ
}

// newSRQ returns nil if the device rightly has none.
func (n *node) newSRQ(depth int) *sharedQueue {
	n.w.Helper()
	srq, err := tryResult(n, "CreateSRQ", func(result func(verbs.SRQ, error)) {
		n.pd.CreateSRQ(verbs.SRQConfig{Depth: depth, Segments: 1}, result)
	})
	if !n.w.supported("SRQ", n.w.can.SRQ, err) {
		return nil
	}
	return &sharedQueue{n.own(stageSRQ, "SRQ.Close", srq.Close), srq}
}
