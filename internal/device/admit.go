package device

import (
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// Spec describes the QP that an endpoint needs.
type Spec struct {
	// Sizes are asked of the device. With Shared, the receive sizes apply only
	// on a device without SRQs.
	Sizes verbs.QPSizes
	// Shared asks for a place on an SRQ.
	Shared bool
	// Buffers is the least number of pooled receives that the endpoint can work
	// with. With zero it posts its own, through PostOwn.
	Buffers int
	// Refused, which Buffers requires, hears that the QP's own queue did not take
	// them. That is usually no cause, but the symptom of a QP that has failed.
	Refused func(error)
}

// Admission is a wait for the pool to grow.
type Admission struct {
	id       verbs.ID
	spec     Spec
	endpoint Endpoint
	done     func(*QP, error)
}

// Cancel keeps the admission's callback from running.
func (a *Admission) Cancel() { a.done = nil }

// Admit gives a resolved or requested ID its QP, with its receives posted, or
// tells why there is no room. Done runs on a later turn of the loop.
func (h *Hub) Admit(id verbs.ID, spec Spec, endpoint Endpoint, done func(*QP, error)) *Admission {
	a := &Admission{id, spec, endpoint, done}
	// Admitting may poll a CQ, which the caller might be doing already.
	h.loop.Defer(func() {
		if a.done == nil {
			return
		}
		d, err := h.device(id.Path().Device)
		if err != nil {
			a.done(nil, err)
			return
		}
		d.admissions.Push(a)
		d.admit()
	})
	return a
}

var errPoolLow = errors.New("pool low")

func (d *Device) admit() {
	for d.admissions.Len() > 0 {
		a := *d.admissions.Front()
		if a.done == nil {
			d.admissions.Pop()
			continue
		}
		q, err := d.createQP(a)
		if errors.Is(err, errPoolLow) {
			if err = d.pool.Grow(); err == nil {
				return
			}
		}
		d.admissions.Pop()
		if a.done != nil {
			a.done(q, err)
		} else if q != nil {
			// It was cancelled by a completion that createQP drained.
			q.Close(func() {})
		}
	}
}

func (d *Device) createQP(a *Admission) (*QP, error) {
	if d.retired != nil {
		return nil, d.retired
	}
	spec, limits := a.spec, d.info.Limits
	spec.Shared = spec.Shared && d.info.Capabilities.SRQ
	spec.Sizes.SendDepth = min(spec.Sizes.SendDepth, limits.QueueDepth)
	spec.Sizes.ReceiveDepth = min(spec.Sizes.ReceiveDepth, limits.QueueDepth)
	if spec.Shared {
		spec.Sizes.ReceiveDepth = 0
	}
	g, err := d.groupFor(spec)
	if err != nil {
		return nil, err
	}
	defer g.lingerIfEmpty()
	wanted := spec.Buffers
	if spec.Shared {
		wanted -= g.shared.surplus()
	}
	if d.pool.Free() < d.sendReserve+wanted && (wanted > 0 || d.pool.Stats().Buffers == 0) {
		return nil, errPoolLow
	}
	cfg := verbs.QPConfig{SendCQ: g.cq, ReceiveCQ: g.cq, Sizes: spec.Sizes}
	if spec.Shared {
		cfg.SRQ = g.srq
	}
	qp, err := a.id.CreateQP(d.pd, cfg)
	if err != nil {
		return nil, fmt.Errorf("create a queue pair on %s: %w", d.info.Name, err)
	}
	return g.join(a, spec, qp), nil
}
