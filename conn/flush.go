package conn

import (
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/device"
)

// run is a link's turn: it delivers what can be, and posts one batch.
func (l *link) run() {
	if l.sending {
		l.deliver()
	}
	if !l.sending {
		return
	}
	c := l.conn
	l.postUrgent()
	l.postRevocations()
	empty := l.postBacklog()
	l.postControl(empty)
	draining := c.current.State() == fsm.Draining
	l.submit(draining || l.signalNext || c.cfg.Raw != nil)
	l.signalNext = false
	l.settleBacklog()
	if draining && empty && l.sending && l.slots.Settled() && l.drained() {
		c.fire(fsm.Drain, nil)
	}
}

// postBacklog posts from the outbox, in order, and reports whether it is empty.
func (l *link) postBacklog() bool {
	for empty := false; l.sending; {
		if l.head == (item{}) {
			if empty {
				return true
			}
			if l.head, empty = l.takeItem(); l.head == (item{}) {
				return empty
			}
		}
		if chunk := l.head.chunk; chunk != nil {
			if !l.postChunk(chunk) {
				return false
			}
			l.countSent(l.head.messages, len(chunk.Bytes)-l.head.messages*wire.RecordOverhead)
			l.freed += len(chunk.Bytes)
			l.keepChunk(chunk)
		} else if o := l.head.op; l.postOp(o) {
			l.registerErr = nil
			l.unref(o, nil)
		} else {
			return false
		}
		l.head = item{}
	}
	return false
}

// takeItem leaves a chunk that cannot go yet, so that it keeps filling.
func (l *link) takeItem() (taken item, nowEmpty bool) {
	c := l.conn
	c.mu.Lock()
	if c.items.Len() > 0 && (c.items.Front().chunk == nil || l.mayPostChunk()) {
		taken = c.items.Pop()
	}
	nowEmpty = c.items.Len() == 0
	c.expected = !nowEmpty
	c.mu.Unlock()
	return taken, nowEmpty
}

func (l *link) countSent(messages, bytes int) {
	m := l.home.Metrics()
	m.MessagesSent += int64(messages)
	m.BytesSent += int64(bytes)
}

// countReceived also books the link's turn, which saves replies from asking for one.
func (l *link) countReceived(messages, bytes int) {
	m := l.home.Metrics()
	m.MessagesReceived += int64(messages)
	m.BytesReceived += int64(bytes)
	c := l.conn
	c.mu.Lock()
	c.stats.MessagesReceived += uint64(messages)
	c.stats.BytesReceived += uint64(bytes)
	c.expected = true
	c.mu.Unlock()
	l.work.Schedule()
}

// registration returns a region's registration for the head of the backlog. While
// that is under way it returns nil, and after a failure registerErr is set.
func (l *link) registration(r *device.Region) *device.Registration {
	d := l.qp.Device()
	reg := d.Registered(r)
	if reg == nil && !l.registering && l.registerErr == nil {
		l.registering = true
		d.Register(r, func(err error) {
			l.registering, l.registerErr = false, err
			l.work.Schedule()
		})
	}
	return reg
}
