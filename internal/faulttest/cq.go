package faulttest

import (
	"slices"

	"github.com/rdmareactor/rdmareactor/verbs"
)

const pullBatch = 64

type cq struct {
	verbs.CQ
	device *device
	memory pinned
	queue  *delayQueue[*qp, verbs.Completion]
	// qps goes by the wrapped provider's numbers.
	qps   map[uint32]*qp
	batch [pullBatch]verbs.Completion
	// current is the completion that a script is looking at.
	current verbs.Completion
	notify  func()
	// failure is what the wrapped CQ last said, kept for Poll to report.
	failure                error
	armed, overrun, closed bool
}

func (d *device) CreateCQ(cfg verbs.CQConfig, result func(verbs.CQ, error)) {
	slowly(d.stack, func(result func(verbs.CQ, error)) { d.createCQ(cfg, result) }, result)
}

func (d *device) createCQ(cfg verbs.CQConfig, result func(verbs.CQ, error)) {
	s := d.stack
	c := &cq{device: d, qps: map[uint32]*qp{}, notify: cfg.Notify}
	c.queue = newDelayQueue[*qp, verbs.Completion](s.host, c.wake)
	err := c.plan(&cfg)
	if err != nil {
		result(nil, err)
		return
	}
	d.inner.CreateCQ(cfg, func(inner verbs.CQ, err error) {
		if err != nil {
			s.provider.unpin(c.memory)
			result(nil, err)
			return
		}
		c.CQ = inner
		s.cqs = append(s.cqs, c)
		s.provider.count(&s.provider.live.CQs, 1)
		result(c, nil)
	})
}

// plan turns what was asked for into what to ask of the wrapped device, and pins it.
func (c *cq) plan(cfg *verbs.CQConfig) error {
	s := c.device.stack
	err := s.setUp("CreateCQ", nil)
	if err != nil {
		return err
	}
	cfg.Depth, cfg.Notify = min(cfg.Depth, c.device.claims.Limits.CQDepth), c.wake
	profile := s.provider.profile
	if profile != nil {
		granted, bytes := profile.cq(cfg.Depth)
		cfg.Depth, c.memory = granted, pinnedQueue(bytes)
	}
	return s.provider.pin(c.memory)
}

func (c *cq) wake() {
	if c.armed && c.notify != nil {
		c.armed = false
		c.notify()
	}
}

func (c *cq) Arm(mode verbs.ArmMode) error {
	err := c.device.stack.ask("Arm", nil, 0)
	if err != nil {
		return err
	}
	was := c.armed
	c.armed = true
	err = c.CQ.Arm(mode)
	if err != nil {
		c.armed = was
	}
	return err
}

func (c *cq) Poll(batch []verbs.Completion) (int, error) {
	s, ready := c.device.stack, &c.queue.ready
	err := s.ask("Poll", nil, 0)
	if err != nil {
		return 0, err
	}
	for more := true; more && ready.Len() < len(batch); {
		more = c.pull(min(pullBatch, len(batch)-ready.Len()))
	}
	n, polled := min(len(batch), ready.Len()), s.script().Polled
	for i := range n {
		batch[i] = ready.Pop()
		if polled != nil {
			polled(batch[i])
		}
	}
	err = c.failure
	if n == 0 && err != nil {
		c.failure = nil
		return 0, err
	}
	return n, nil
}

// pull takes up to limit completions from the wrapped CQ, and reports whether it
// may have more.
func (c *cq) pull(limit int) bool {
	var n int
	n, c.failure = c.CQ.Poll(c.batch[:limit])
	for _, completion := range c.batch[:n] {
		c.admit(completion)
	}
	// What waits here would have taken up room in the device's queue.
	if c.queue.len() > c.Depth() && len(c.queue.waiting) > 0 && !c.overrun {
		c.overrun = true
		c.device.stack.InjectDevice(verbs.DeviceEvent{Kind: verbs.CQError, Device: c.device, CQ: c})
	}
	return n == limit
}

func (c *cq) pullAll() {
	for more := !c.closed; more; {
		more = c.pull(pullBatch)
	}
}

func (c *cq) admit(completion verbs.Completion) {
	s, q := c.device.stack, c.qps[completion.QP]
	if q == nil {
		c.queue.ready.Push(completion)
		return
	}
	completion.QP = q.number
	if q.failed {
		completion = withStatus(completion, verbs.StatusFlushed)
	}
	action := Pass
	if !q.id.closed {
		c.current = completion
		action = decide(s, s.script().Completion, &c.current, s.odds().Completions)
		completion = c.current
	}
	if action == Fail && completion.Status == verbs.StatusOK {
		completion, q.failed = withStatus(completion, verbs.StatusGeneral), true
		q.failInner()
	}
	in := lanesOf(completion)
	it := item[*qp, verbs.Completion]{completion, q, in, in, s.gateFor(action)}
	if action != Drop {
		c.queue.push(it)
	}
	if action == Duplicate {
		c.queue.push(it)
	}
}

func withStatus(c verbs.Completion, status verbs.Status) verbs.Completion {
	return verbs.Completion{ID: c.ID, QP: c.QP, Status: status}
}

// lanesOf puts a failure, which does not tell its queue, in both.
func lanesOf(c verbs.Completion) lanes {
	switch {
	case c.Status != verbs.StatusOK:
		return allLanes
	case c.Op == verbs.OpReceive || c.Op == verbs.OpReceiveWrite:
		return receiveLane
	}
	return sendLane
}

func (c *cq) Close(result func(error)) {
	s := c.device.stack
	if s.provider.profile != nil && len(c.qps) > 0 {
		_ = s.provider.breach("a CQ was closed while a QP still used it")
	}
	c.armed = c.armed && len(c.qps) > 0
	s.slowly(c.close, result)
}

func (c *cq) close(done func(error)) {
	s := c.device.stack
	c.CQ.Close(func(err error) {
		if err == nil {
			c.closed, c.armed = true, false
			c.queue.timer.Stop()
			s.cqs = slices.DeleteFunc(s.cqs, func(other *cq) bool { return other == c })
			s.provider.unpin(c.memory)
		}
		done(s.provider.countClose(&s.provider.live.CQs, err))
	})
}

// Depth keeps to the claimed limit, which a device may have rounded up.
func (c *cq) Depth() int { return min(c.CQ.Depth(), c.device.claims.Limits.CQDepth) }
