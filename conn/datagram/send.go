package datagram

import (
	"context"
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// outgoing is a datagram between Send and the device, in ordinary memory.
type outgoing struct {
	to      verbs.Peer
	payload []byte
	handle  *handle
}

// backlog is the unsent datagrams. Endpoint.mu guards all but taken.
type backlog struct {
	// queued is what the loop has not yet seen, and size counts the rest too.
	queued      fifo.Queue[*outgoing]
	size        int
	free, taken []*outgoing
	// full is set from a refusal until OnWritable.
	full bool
	// changed, if not nil, is what SendWait waits on.
	changed chan struct{}
}

func (b *backlog) wakeWaiters() {
	if b.changed != nil {
		close(b.changed)
		b.changed = nil
	}
}

var errNoPeer = fmt.Errorf("send: %w: the zero Peer names nobody", ErrAddress)

// Send copies a datagram for a peer, or for a group that the endpoint is in. It
// never waits, and a nil error does not promise that the datagram arrives. It
// returns ErrMessageSize over the MTU, ErrBacklogFull at Config.MaxBacklog, and
// ErrUnavailable while the device or the group is lost.
func (e *Endpoint) Send(to Peer, payload []byte) error {
	e = e.via(to)
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.sendLocked(to, payload)
}

// SendWait is Send, but waits while the backlog is full or the device or group is
// lost. In a callback, use [Endpoint.Send].
func (e *Endpoint) SendWait(ctx context.Context, to Peer, payload []byte) error {
	err := ctx.Err()
	if err != nil {
		return err
	}
	for {
		changed, refusal := e.via(to).sendOrWatch(to, payload)
		if changed == nil {
			return refusal
		}
		err := e.host.loop.Await(ctx, changed)
		if err != nil {
			return fmt.Errorf("%w: %w", err, refusal)
		}
	}
}

// sendOrWatch returns a channel if the refusal can pass.
func (e *Endpoint) sendOrWatch(to Peer, payload []byte) (<-chan struct{}, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	err := e.sendLocked(to, payload)
	if !errors.Is(err, ErrBacklogFull) && !errors.Is(err, ErrUnavailable) {
		return nil, err
	}
	if e.backlog.changed == nil {
		e.backlog.changed = make(chan struct{})
	}
	return e.backlog.changed, err
}

func (e *Endpoint) sendLocked(to Peer, payload []byte) error {
	route, err := e.routeLocked(to)
	b := &e.backlog
	switch {
	case len(payload) > e.mtu:
		return fmt.Errorf("%w: a datagram has %d bytes, and the limit is the MTU, %d", ErrMessageSize, len(payload), e.mtu)
	case err != nil:
		return err
	case b.size == e.cfg.MaxBacklog:
		b.full = true
		return ErrBacklogFull
	}
	var o *outgoing
	n := len(b.free)
	if n > 0 {
		o, b.free = b.free[n-1], b.free[:n-1]
	} else {
		o = &outgoing{payload: make([]byte, 0, e.mtu)}
	}
	o.to, o.payload = route, append(o.payload[:0], payload...)
	b.size++
	b.queued.Push(o)
	if b.queued.Len() == 1 {
		e.host.loop.Post(e.wake)
	}
	return nil
}

func (e *Endpoint) routeLocked(to Peer) (verbs.Peer, error) {
	switch {
	case !to.IP().IsValid():
		return verbs.Peer{}, errNoPeer
	case !to.isGroup() || e.closing.Load():
		return to.route, e.refusalLocked()
	}
	m := e.groups[to.IP()]
	switch {
	case m == nil:
		return verbs.Peer{}, fmt.Errorf("send to %v: %w", to, ErrNotJoined)
	case e.down == nil && !m.route.IP.IsValid():
		return verbs.Peer{}, fmt.Errorf("group %v is %w", to, ErrUnavailable)
	}
	return m.route, e.down
}

func (e *Endpoint) flushSoon() {
	if e.link != nil && e.link.ready {
		e.link.work.Schedule()
	}
}

// takeQueued hands over some of what Send has queued, on the loop, and reports
// whether more is left. Each must be recycled or dropped in the end, and take must
// not end the link.
func (e *Endpoint) takeQueued(take func(*outgoing)) (more bool) {
	b := &e.backlog
	b.taken = b.taken[:0]
	e.mu.Lock()
	for range min(b.queued.Len(), stepSize) {
		b.taken = append(b.taken, b.queued.Pop())
	}
	more = b.queued.Len() > 0
	e.mu.Unlock()
	for _, o := range b.taken {
		take(o)
	}
	return more
}

// recycle takes datagrams out of the backlog.
func (e *Endpoint) recycle(done ...*outgoing) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.backlog.size -= len(done)
	e.backlog.free = append(e.backlog.free, done...)
}

func (e *Endpoint) drop(o *outgoing) {
	if o.handle != nil {
		o.handle.release()
		o.handle = nil
	}
	e.countDrops(&e.counts.sendDrops, 1)
	e.recycle(o)
}

// checkRoom waits until half of a full backlog has left, so that senders are woken
// for a batch. It reports whether all has.
func (e *Endpoint) checkRoom() (empty bool) {
	b := &e.backlog
	e.mu.Lock()
	room, empty := b.full && b.size <= e.cfg.MaxBacklog/2, b.size == 0
	e.mu.Unlock()
	if room {
		e.announceRoom()
	}
	return empty
}

func (e *Endpoint) announceRoom() {
	e.mu.Lock()
	e.backlog.full = false
	e.backlog.wakeWaiters()
	e.mu.Unlock()
	e.call(e.onWritable)
}

func (e *Endpoint) callOnWritable() {
	if e.cfg.OnWritable != nil && !e.closing.Load() {
		e.cfg.OnWritable(e)
	}
}
