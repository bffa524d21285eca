package datagram

import (
	"fmt"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// inbox is a link's receives. Each has its routing header apart from its payload,
// because the two together can be larger than a buffer of the pool.
type inbox struct {
	buffers []verbs.Segment
	// slots holds a header and a payload for each receive, by its tag.
	slots    [][2]verbs.Segment
	unposted []verbs.ReceiveRequest
	refill   loop.Job
}

// setUpReceives posts every receive, or reports false while the pool grows.
func (l *link) setUpReceives() (bool, error) {
	in, depth, mtu := &l.inbox, l.qp.Sizes().ReceiveDepth, l.path.MTU
	size := l.qp.Device().Pool().Stats().BufferSize
	if mtu <= 0 || mtu > size {
		return false, fmt.Errorf("the MTU of %s is %d bytes; Pool.BufferSize, %d, must hold that", l.device.Name, mtu, size)
	}
	headers, payloads := buffersFor(depth, verbs.DatagramHeaderSize, size), buffersFor(depth, mtu, size)
	var err error
	in.buffers, err = l.qp.Borrow(headers + payloads)
	if err != nil {
		return false, fmt.Errorf("ReceiveDepth %d needs %d buffers: %w", depth, headers+payloads, err)
	} else if in.buffers == nil {
		return false, nil
	}
	in.refill.Init(l.endpoint.host.loop, loop.Settle, func() {
		err := l.postReceives()
		if err != nil {
			l.Failed(err)
		}
	})
	in.slots = make([][2]verbs.Segment, depth)
	for i := range in.slots {
		in.slots[i] = [2]verbs.Segment{piece(in.buffers, i, verbs.DatagramHeaderSize), piece(in.buffers[headers:], i, mtu)}
		l.freeSlot(uint32(i))
	}
	err = l.postReceives()
	return err == nil, err
}

func buffersFor(pieces, pieceSize, bufferSize int) int {
	each := bufferSize / pieceSize
	return (pieces + each - 1) / each
}

// piece cuts equal buffers into pieces of the given size, and returns the i-th.
func piece(buffers []verbs.Segment, i, size int) verbs.Segment {
	each := len(buffers[0].Bytes) / size
	buffer, start := buffers[i/each], i%each*size
	return verbs.Segment{Bytes: buffer.Bytes[start : start+size : start+size], Key: buffer.Key}
}

func (l *link) freeSlot(tag uint32) {
	in := &l.inbox
	in.unposted = append(in.unposted, verbs.ReceiveRequest{ID: l.qp.OwnID(tag), Segments: in.slots[tag][:]})
}

func (l *link) postReceives() error {
	if l.ended {
		return nil
	}
	_, err := l.qp.PostReceive(l.inbox.unposted)
	l.inbox.unposted = l.inbox.unposted[:0]
	if err != nil {
		return fmt.Errorf("post receives: %w", err)
	}
	return nil
}

// ReceivedOwn implements device.QPOwner.
func (l *link) ReceivedOwn(tag uint32, c *verbs.Completion) {
	e := l.endpoint
	if c.Status != verbs.StatusOK {
		if c.Status != verbs.StatusFlushed {
			e.countDrops(&e.counts.receiveDrops, 1)
		}
		l.Failed(c.Err())
	} else {
		m, ok := l.parse(&l.inbox.slots[tag], c)
		if ok {
			e.enqueue(callback{link: l, tag: tag, message: m})
		} else {
			e.countDrops(&e.counts.receiveDrops, 1)
			l.repost(tag)
		}
	}
}

// repost posts a receive again, after the callbacks of this round.
func (l *link) repost(tag uint32) {
	l.freeSlot(tag)
	l.inbox.refill.Schedule()
}

// Received implements device.QPOwner. A link has no pooled receive queue.
func (l *link) Received(verbs.Segment, *verbs.Completion, bool) {}

// parse reports false for a datagram that must be dropped.
func (l *link) parse(slot *[2]verbs.Segment, c *verbs.Completion) (Message, bool) {
	header, payload := slot[0].Bytes, slot[1].Bytes
	size := int(c.Bytes) - len(header)
	if size < 0 || size > len(payload) || l.ended {
		return Message{}, false
	}
	from, err := l.qp.Device().PD().Sender(*c, header, l.path.Port)
	// A forged sender must not make us reply to a whole group.
	return Message{payload[:size:size], Peer{route: from}}, err == nil && !from.IP.IsMulticast()
}

// deliver drops a datagram whose link has ended, because its buffer may be gone.
func (l *link) deliver(tag uint32, m Message) {
	e := l.endpoint
	l.repost(tag)
	if l.ended || e.closing.Load() {
		e.countDrops(&e.counts.receiveDrops, 1)
		return
	}
	metrics := e.host.Metrics()
	metrics.MessagesReceived++
	metrics.BytesReceived += int64(len(m.bytes))
	e.counts.received.Add(1)
	if e.cfg.OnMessage != nil {
		e.host.loop.Guard("a callback", func() { e.cfg.OnMessage(e, m) }, e.callbackFailed)
	}
}
