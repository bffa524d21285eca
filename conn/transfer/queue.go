package transfer

import "container/list"

// queues is a connection's view of Client.ready. A transfer that it cannot start waits
// with the cause, here or in its route, so that no event looks at them all.
type queues struct {
	// resumed have had their wait, and go before those that are fresh.
	resumed, fresh list.List
	// cold waits for the connection to be loading less from a disk.
	cold list.List
}

// queuePosition is where a transfer is in one connection's queues, if it is.
type queuePosition struct {
	in      *list.List
	element *list.Element
}

func (p *queuePosition) leave() {
	if p.in != nil {
		p.in.Remove(p.element)
		*p = queuePosition{}
	}
}

// moveTo puts the transfer at the end of one of the connection's lists.
func (k *connection) moveTo(in *list.List, t *Transfer) {
	p := &t.positions[k.index]
	p.leave()
	*p = queuePosition{in, in.PushBack(t)}
}

// enqueue gives a transfer the last turn.
func (c *Client) enqueue(t *Transfer) {
	c.dequeue(t)
	t.queued = c.ready.PushBack(t)
	for k := range c.liveConnections {
		k.moveTo(&k.queues.fresh, t)
	}
}

// enqueueFirst gives it the next.
func (c *Client) enqueueFirst(t *Transfer) {
	c.dequeue(t)
	t.queued = c.ready.PushFront(t)
	for k := range c.liveConnections {
		t.positions[k.index] = queuePosition{&k.queues.resumed, k.queues.resumed.PushFront(t)}
	}
}

func (c *Client) dequeue(t *Transfer) {
	if t.queued == nil {
		return
	}
	c.ready.Remove(t.queued)
	t.queued = nil
	for i := range t.positions {
		t.positions[i].leave()
	}
}

// enqueueAll has the connection consider every transfer that has ranges to start.
func (k *connection) enqueueAll() {
	for at := k.client.ready.Front(); at != nil; at = at.Next() {
		k.moveTo(&k.queues.fresh, at.Value.(*Transfer))
	}
}

// resume follows the answer that a route's transfers were waiting for.
func (k *connection) resume(way *route) {
	for way.waiting.Len() > 0 {
		k.moveTo(&k.queues.resumed, way.waiting.Front().Value.(*Transfer))
	}
}

// first returns the transfer to consider next, or nil.
func (k *connection) first() *Transfer {
	q := &k.queues
	var at *list.Element
	switch {
	case q.cold.Len() > 0 && k.mayLoad():
		at = q.cold.Front()
	case q.resumed.Len() > 0:
		at = q.resumed.Front()
	case q.fresh.Len() > 0:
		at = q.fresh.Front()
	default:
		return nil
	}
	return at.Value.(*Transfer)
}
