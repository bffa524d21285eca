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
	slots  [][2]verbs.Segment
	vacant []verbs.ReceiveRequest
	refill loop.Job
}

// stock posts every receive, or reports false while the pool grows.
func (l *link) stock() (bool, error) {
	in, depth, mtu := &l.inbox, l.qp.Sizes().ReceiveDepth, l.path.MTU
	size := l.qp.Device().Pool().Stats().BufferSize
	if mtu <= 0 || mtu > size {
		return false, fmt.Errorf("the MTU of %s is %d bytes; Pool.BufferSize, %d, must hold that", l.device.Name, mtu, size)
	}
	headers, payloads := buffersFor(depth, verbs.DatagramHeaderSize, size), buffersFor(depth, mtu, size)
	var err error
	if in.buffers, err = l.qp.Borrow(headers + payloads); err != nil {
		return false, fmt.Errorf("ReceiveDepth %d needs %d buffers: %w", depth, headers+payloads, err)
	} else if in.buffers == nil {
		return false, nil
	}
	in.refill.Init(l.endpoint.home.loop, loop.Settle, func() {
		if err := l.postReceives(); err != nil {
			l.Failed(err)
		}
	})
	in.slots = make([][2]verbs.Segment, depth)
	for i := range in.slots {
		in.slots[i] = [2]verbs.Segment{piece(in.buffers, i, verbs.DatagramHeaderSize), piece(in.buffers[headers:], i, mtu)}
		l.vacate(uint32(i))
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

func (l *link) vacate(tag uint32) {
	in := &l.inbox
	in.vacant = append(in.vacant, verbs.ReceiveRequest{ID: l.qp.OwnID(tag), Segments: in.slots[tag][:]})
}

func (l *link) postReceives() error {
	if l.ended {
		return nil
	}
	_, err := l.qp.PostReceive(l.inbox.vacant)
	l.inbox.vacant = l.inbox.vacant[:0]
	if err != nil {
		return fmt.Errorf("post receives: %w", err)
	}
	return nil
}

// ReceivedOwn implements device.Endpoint.
func (l *link) ReceivedOwn(tag uint32, c *verbs.Completion) {
	e := l.endpoint
	if c.Status != verbs.StatusFlushed && !l.deliver(&l.inbox.slots[tag], c) {
		e.countDrops(&e.counts.receiveDrops, 1)
	}
	if c.Status != verbs.StatusOK {
		l.Failed(c.Err())
		return
	}
	l.vacate(tag)
	l.inbox.refill.Schedule()
}

// Received implements device.Endpoint. A link has no pooled receive queue.
func (l *link) Received(verbs.Segment, *verbs.Completion) {}

// deliver reports false if the datagram is dropped.
func (l *link) deliver(slot *[2]verbs.Segment, c *verbs.Completion) bool {
	e, header, payload := l.endpoint, slot[0].Bytes, slot[1].Bytes
	size := int(c.Bytes) - len(header)
	if c.Status != verbs.StatusOK || size < 0 || size > len(payload) || l.ended || e.closing.Load() {
		return false
	}
	from, err := l.qp.Device().PD().Sender(*c, header, l.path.Port)
	// A reply must not be turned on a whole group.
	if err != nil || from.IP.IsMulticast() {
		return false
	}
	metrics := e.home.Metrics()
	metrics.MessagesReceived++
	metrics.BytesReceived += int64(size)
	e.counts.received.Add(1)
	e.handOver(Message{payload[:size:size], Peer{from}})
	return true
}

func (e *Endpoint) handOver(m Message) {
	if e.cfg.OnMessage != nil {
		e.home.loop.Guard("a callback", func() { e.cfg.OnMessage(e, m) }, e.callbackFailed)
	}
}
