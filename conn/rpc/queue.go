package rpc

import (
	"container/list"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// Streams have a queue and a limit of their own, so that however many stay open, other
// calls go on.
const (
	unaryLane = iota
	streamLane
	lanes
)

func (k *call) lane() int {
	if k.stream != nil {
		return streamLane
	}
	return unaryLane
}

// checkUnsent refuses more bytes of Go beyond the limit, unless they are the only ones.
func checkUnsent(queued, more int) error {
	if queued > 0 && more > 0 && queued+more > maxQueuedBytes {
		return fmt.Errorf("%w: the client has %d bytes of calls unsent", ErrOverloaded, queued)
	}
	return nil
}

// submit sends or queues a call, unless it returns an error.
func (c *Client) submit(k *call) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Any other caller waits, which is its limit.
	unbounded := k.done != nil && k.stream == nil
	switch {
	case c.ended != nil:
		return c.ended
	case c.draining:
		return reactor.ErrClosed
	case c.ready == nil && !k.waitForReady:
		return c.notReadyLocked()
	case unbounded && c.unfinished-c.streams >= c.cfg.MaxCalls:
		return fmt.Errorf("%w: the client has %d calls unfinished", ErrOverloaded, c.cfg.MaxCalls)
	}
	refusal := checkUnsent(c.copied, k.copied)
	if refusal != nil {
		return refusal
	}
	c.copied += k.copied
	queue, taken := &c.queues[k.lane()], false
	if c.ready != nil {
		c.ready.approachLocked(k)
	}
	if c.ready != nil && queue.Len() == 0 {
		var err error
		taken, err = c.ready.takeLocked(k)
		if err != nil {
			k.dropRequestLocked()
			return err
		}
	}
	if !taken {
		k.element = queue.PushBack(k)
		if !k.waitForReady {
			c.failFast[k] = struct{}{}
		}
	}
	k.countLocked(1)
	if k.done != nil && k.ctx.Done() != nil {
		k.watchLocked()
	}
	return nil
}

func (k *call) countLocked(change int) {
	c := k.client
	c.unfinished += change
	if k.stream != nil {
		c.streams += change
	}
	if c.backend != nil {
		c.backend.load.Store(int64(c.unfinished))
	}
}

func (c *Client) queued() int { return c.queues[unaryLane].Len() + c.queues[streamLane].Len() }

// pumpLocked sends queued calls, in the order of their arrival, while the connection takes them.
func (c *Client) pumpLocked() {
	steps := 0
	for lane := range c.queues {
		for c.ready != nil && c.queues[lane].Len() > 0 && c.ready.takeFirstLocked(&c.queues[lane]) {
			steps++
			if steps == stepSize {
				c.wakeLocked()
				return
			}
		}
	}
}

// wakeLocked has the loop pump.
func (c *Client) wakeLocked() {
	if c.ready != nil && c.queued() > 0 {
		c.ready.Wake()
	}
}

// takeFirstLocked reports whether the queue's first call has left it.
func (cc *clientConn) takeFirstLocked(queue *list.List) bool {
	k := queue.Front().Value.(*call)
	k.refreshTimeout()
	cc.exposeLocked(k)
	taken, err := cc.takeLocked(k)
	if err != nil {
		k.abandonLocked(err)
	} else if taken {
		k.dequeueLocked()
	}
	return taken || err != nil
}

func (k *call) refreshTimeout() {
	if !k.deadline.IsZero() {
		wire.SetTimeout(k.head, time.Until(k.deadline))
	}
}

func (k *call) dequeueLocked() {
	k.client.queues[k.lane()].Remove(k.element)
	delete(k.client.failFast, k)
	k.element = nil
}

// takeLocked puts a call on the connection, unless it must wait or never can go.
func (cc *clientConn) takeLocked(k *call) (taken bool, err error) {
	c := cc.client
	switch {
	case len(k.body) > cc.maxRequest:
		return false, checkBody("request", len(k.body), cc.maxRequest)
	case k.pinned != nil && k.pinned != cc:
		return false, fmt.Errorf("%w: the connection to %s has been replaced", ErrNotReady, c.addr)
	case cc.active[k.lane()] >= cc.maxCalls:
		return false, nil
	}
	if cc.broken == nil {
		cc.lastID++
		cc.mux.Open(&k.flow, cc.lastID, k)
		k.cc = cc
		if k.bulkBuffers != nil {
			k.bulkBuffers.lendLocked()
		} else {
			k.sendLocked()
		}
	}
	if cc.broken == nil || k.cc != nil && k.bulkBuffers != nil {
		cc.active[k.lane()]++
		return true, nil
	}
	// The connection is ending, and OnClose is yet to say so.
	cc.mux.Close(&k.flow)
	k.cc = nil
	if k.waitForReady {
		return false, nil
	}
	return false, fmt.Errorf("%w: the connection to %s is ending", ErrNotReady, c.addr)
}

func (k *call) sendLocked() {
	if k.cc.mux.Send(&k.flow, &mux.Message{Kind: wire.KindCall, Flags: k.flags, Head: k.head, Body: k.body}) {
		k.Sent(wire.KindCall)
	}
}

// Sent implements mux.Owner.
func (k *call) Sent(kind wire.Kind) {
	switch {
	case kind == wire.KindData:
		k.stream.pipe.sentLocked()
	case kind == wire.KindCall && k.cc.broken == nil:
		k.mayHaveRun, k.reply.Conn = true, k.cc.conn
		k.dropRequestLocked()
		if k.stream != nil {
			k.stream.openedLocked(k.cc)
		}
	}
}

func (k *call) dropRequestLocked() {
	if k.encoded != k.small {
		k.encoded.Free()
	}
	k.client.copied -= k.copied
	k.encoded, k.head, k.body, k.copied = nil, nil, nil, 0
}

// detachLocked takes a call out of the queue or off its connection, if it is there.
func (k *call) detachLocked() {
	c, cc := k.client, k.cc
	switch {
	case k.element != nil:
		k.dequeueLocked()
	case cc != nil:
		cc.mux.Close(&k.flow)
		cc.active[k.lane()]--
		k.cc = nil
		cc.closeIfDrainedLocked()
		c.wakeLocked()
	default:
		return
	}
	k.unwatchLocked()
	k.dropRequestLocked()
	k.countLocked(-1)
	c.endIfDrainedLocked()
}

// failQueueLocked fails the queued calls that do not wait for the next connection.
func (c *Client) failQueueLocked() {
	cause := c.notReadyLocked()
	c.sweepLocked(c.queued(), func(step func()) {
		for k := range c.failFast {
			if c.ready != nil {
				return
			}
			k.abandonLocked(cause)
			step()
		}
		if c.draining && c.ready == nil {
			c.emptyQueuesLocked(reactor.ErrClosed, step)
		}
	})
}

func (c *Client) emptyQueuesLocked(cause error, step func()) {
	for lane := range c.queues {
		for c.queues[lane].Len() > 0 {
			c.queues[lane].Front().Value.(*call).abandonLocked(cause)
			step()
		}
	}
}
