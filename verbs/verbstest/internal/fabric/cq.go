package fabric

import (
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

type cq struct {
	object
	depth         int
	entries       fifo.Queue[completion]
	notify        verbs.Timer
	mode          verbs.ArmMode
	armed, broken bool
}

type completion struct {
	verbs.Completion
	qp *qp
	// frees, if not zero, is the serial of the send request that it reports.
	frees int
}

func (h handle) CreateCQ(cfg verbs.CQConfig, result func(verbs.CQ, error)) {
	result(h.createCQ(cfg))
}

func (h handle) createCQ(cfg verbs.CQConfig) (verbs.CQ, error) {
	if h.gone {
		return nil, errGone
	}
	if cfg.Depth < 1 || cfg.Vector < 0 || cfg.Vector >= h.limits.CompletionVectors {
		return nil, h.fabric.misuse("a CQ of depth %d on vector %d: %w", cfg.Depth, cfg.Vector, syscall.EINVAL)
	}
	c := &cq{object: object{handle: h, kind: "CQ"}, depth: min(cfg.Depth, h.limits.CQDepth), notify: h.stack.host.NewTimer(cfg.Notify)}
	c.open(&h.fabric.Live.CQs)
	h.cqs = append(h.cqs, c)
	return c, nil
}

func (c *cq) Depth() int { return c.depth }

func (c *cq) add(entry completion, solicited bool) {
	if c.broken {
		return
	}
	if c.entries.Len() == c.depth {
		_ = c.fabric.misuse("a CQ of depth %d was overrun", c.depth)
		c.fail()
		return
	}
	entry.QP = entry.qp.number
	if entry.Status != verbs.StatusOK {
		// Nothing else is valid on failure.
		entry.Completion = verbs.Completion{ID: entry.ID, Status: entry.Status, QP: entry.QP}
	}
	c.entries.Push(entry)
	if c.armed && (c.mode == verbs.ArmAny || solicited || entry.Status != verbs.StatusOK) {
		c.armed = false
		c.notify.Reset(c.fabric.latency())
	}
}

// fail ends the CQ, and with it every QP that uses it.
func (c *cq) fail() {
	if c.broken {
		return
	}
	c.broken = true
	c.raise(verbs.DeviceEvent{Kind: verbs.CQError, CQ: c}, &c.object)
	for _, q := range c.qps {
		if q.sendCQ == c || q.receiveCQ == c {
			q.failWith(verbs.QPFatal)
		}
	}
}

// purge drops a destroyed QP's completions, as mlx5 does.
func (c *cq) purge(q *qp) {
	for range c.entries.Len() {
		entry := c.entries.Pop()
		if entry.qp != q {
			c.entries.Push(entry)
		}
	}
}

func (c *cq) Poll(batch []verbs.Completion) (int, error) {
	err := c.usable("Poll")
	if err != nil {
		return 0, err
	}
	n := min(len(batch), c.entries.Len())
	for i := range n {
		entry := c.entries.Pop()
		batch[i], entry.qp.freed = entry.Completion, max(entry.qp.freed, entry.frees)
	}
	return n, nil
}

func (c *cq) Arm(mode verbs.ArmMode) error {
	if mode == verbs.ArmSolicited && !c.can.SolicitedArming {
		return unsupported("solicited arming")
	}
	err := c.usable("Arm")
	c.armed, c.mode = err == nil, mode
	return err
}

func (*cq) Moderate(int, time.Duration) error { return unsupported("moderation of CQs") }

func (c *cq) Close(result func(error)) { result(c.destroy()) }

func (c *cq) destroy() error {
	err := c.close(&c.fabric.Live.CQs)
	if err == nil {
		c.notify.Stop()
		c.cqs = without(c.cqs, c)
	}
	return err
}
