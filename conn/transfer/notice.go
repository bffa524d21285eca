package transfer

import "slices"

// notice is a transfer's message to the server's application.
type notice struct {
	transfer *Transfer
	data     []byte
	queued   bool
	// These are set when it is first sent. A server that has since forgotten the
	// session cannot tell whether it had the notice.
	number, session uint64
}

// notices is the queue of those that are due and unanswered. They all go over one
// connection, in order, so one number lets the server recognise every repeat.
type notices struct {
	queue []*notice
	// via has been sent the first sent of them.
	via  *connection
	sent int
}

func (q *notices) add(n *notice) {
	if !n.queued {
		n.queued, q.queue = true, append(q.queue, n)
	}
}

func (q *notices) remove(n *notice) {
	if n == nil || !n.queued {
		return
	}
	i := slices.Index(q.queue, n)
	// They are answered in order, so few come before it.
	copy(q.queue[1:], q.queue[:i])
	q.queue[0], q.queue = nil, q.queue[1:]
	if i < q.sent {
		q.sent--
	}
}

func (q *notices) send(c *Client) {
	if q.sent == 0 && len(q.queue) > 0 {
		q.via = c.preferred()
	}
	for ; q.via != nil && q.via.up && q.sent < len(q.queue); q.sent++ {
		n := q.queue[q.sent]
		if n.number == 0 {
			n.number, n.session = c.nextSerial(), q.via.session
		}
		q.via.send(message{kind: kindNotice, id: n.number, ref: n.session, body: n.data})
	}
}

func (q *notices) lost(k *connection) {
	if q.via == k {
		q.via, q.sent = nil, 0
	}
}

// answered ends a transfer. The answer may be to a notice that has been given up.
func (q *notices) answered(m message) {
	if q.sent > 0 && q.queue[0].number == m.id {
		q.queue[0].transfer.finish(statusError(m))
	}
}
