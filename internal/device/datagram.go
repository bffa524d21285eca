package device

import "github.com/rdmareactor/rdmareactor/verbs"

// Borrow takes n buffers from the pool for receives that the owner lays out
// and posts itself. With neither buffers nor an error, the pool is growing and
// Wake follows.
func (q *QP) Borrow(n int) ([]verbs.Segment, error) {
	d := q.Device()
	if d.pool.Free() < d.sendReserve+n {
		err := d.pool.Grow()
		if err != nil {
			return nil, err
		}
		if !q.waitsForBuffer {
			q.waitsForBuffer = true
			d.bufferWaiters.Push(q)
		}
		return nil, nil
	}
	buffers := make([]verbs.Segment, n)
	for i := range buffers {
		buffers[i], _ = d.pool.Get(d.sendReserve)
	}
	d.owned += n
	d.committed += n
	return buffers, nil
}

// Return gives back what Borrow gave, once Close is done.
func (q *QP) Return(buffers []verbs.Segment) {
	d := q.Device()
	d.owned -= len(buffers)
	d.committed -= len(buffers)
	for _, buffer := range buffers {
		d.put(buffer)
	}
}

// CreateAddress makes an address handle without blocking the loop. Done may run
// at once. The QP must stay open until it has, and the handle be closed by the
// end of Close's callback.
func (q *QP) CreateAddress(peer verbs.Peer, done func(verbs.Address, error)) {
	q.Device().pd.CreateAddress(peer, done)
}
