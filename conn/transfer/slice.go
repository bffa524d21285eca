package transfer

import (
	"cmp"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
)

// slice is the part of a batch that one connection moves at a time. It is over when
// the device has let go of it and, unless it is a one-sided Read, the server has
// acknowledged it.
type slice struct {
	id       uint64
	transfer *Transfer
	route    *route
	ranges   []Range
	size     int
	started  time.Time
	// copied means that it travels as a message.
	copied bool

	// ops counts the unfinished operations. Once they are posted it is for the loop
	// alone, and needs no lock.
	ops       int
	awaitsAck bool
	err       error
}

func (s *slice) cost() int { return s.size + len(s.ranges)*rangeCost }

// start sends a transfer's next slice.
func (k *connection) start(t *Transfer) {
	s := &slice{id: k.client.nextSerial(), transfer: t, route: k.routes[t.remote.handle], started: time.Now()}
	s.copied = len(s.route.keys) == 0 || t.copyOn&(1<<k.index) != 0 || (!t.write && k.info.ReadDepth == 0)
	// A batch that one slice would hold is still shared among the links.
	share := max(minQuota, t.total/int64(len(k.client.links)))
	limit, send := int(min(share, int64(k.quota.sliceSize()))), k.post
	if s.copied {
		limit, send = min(limit, maxCopied), k.sendCopy
	}
	s.ranges, s.size = t.plan.take(limit)
	k.slices[s.id] = s
	k.quota.used += s.cost()
	s.route.inFlight++
	t.inFlight, t.turn = t.inFlight+1, t.turn+s.cost()
	if s.err = send(s); isLocal(s.err) {
		k.settle(s)
	} else if s.err != nil {
		k.sendFailed(s.err)
	}
}

// opLists holds room for the arguments of one Post.
var opLists = sync.Pool{New: func() any { return new([maxExtents]conn.Op) }}

// post makes one operation of each run of ranges that is contiguous at the server.
func (k *connection) post(s *slice) error {
	t := s.transfer
	op := conn.Op{Kind: conn.OpRead, Done: func(err error) { k.opDone(s, err) }}
	if t.write {
		op.Kind = conn.OpWrite
	}
	list := opLists.Get().(*[maxExtents]conn.Op)
	ops, local, first := list[:0], make([]conn.Slice, len(s.ranges)), 0
	defer func() {
		clear(ops)
		opLists.Put(list)
	}()
	for i, r := range s.ranges {
		local[i] = t.local.Slice(r.Local, r.Length)
		if i == 0 || r.Remote != s.ranges[i-1].Remote+s.ranges[i-1].Length || r.Remote%keySpan == 0 {
			op.Remote, op.Offset = s.route.keys[r.Remote/keySpan], uint64(r.Remote%keySpan)
			ops, first = append(ops, op), i
		}
		ops[len(ops)-1].Local = local[first : i+1]
	}
	s.ops = len(ops)
	if err := k.conn.Post(ops...); err != nil {
		s.ops = 0
		return err
	}
	if s.awaitsAck = t.write; t.write {
		k.send(message{kind: kindSync, id: s.id})
	}
	return nil
}

func (k *connection) opDone(s *slice, err error) {
	if s.ops--; s.ops > 0 && err == nil {
		return
	}
	k.client.onLoop(func() {
		if s.err = cmp.Or(s.err, err); errors.Is(err, net.ErrClosed) {
			k.up = false
		}
		k.settle(s)
	})
}

func (k *connection) sendCopy(s *slice) error {
	t := s.transfer
	if err := t.checkLocal(); err != nil {
		return err
	}
	m := message{kind: kindGet, id: s.id, ref: t.remote.handle, size: len(s.ranges)}
	if t.write {
		m.kind = kindPut
	}
	buffer := messageBuffers.Get().(*[maxMessage]byte)
	defer messageBuffers.Put(buffer)
	b := m.append(buffer[:0])
	for _, r := range s.ranges {
		b = appendExtent(b, r)
	}
	for i := 0; t.write && i < len(s.ranges); i++ {
		r := s.ranges[i]
		if !copyGuarded(buffer[len(b):], t.local.Bytes()[r.Local:][:r.Length]) {
			return errLocalFault
		}
		b = b[:len(b)+r.Length]
	}
	err := k.conn.Send(b)
	s.awaitsAck = err == nil
	return err
}

func (k *connection) acknowledged(m message) error {
	s := k.slices[m.id]
	if s == nil || !s.awaitsAck {
		return violation("an Ack of no slice")
	}
	err := statusError(m)
	if err == nil && !s.transfer.write {
		if len(m.body) != s.size {
			return violation("%d bytes in answer to a Get of %d", len(m.body), s.size)
		}
		err = s.scatter(m.body)
	}
	s.awaitsAck, s.err = false, cmp.Or(s.err, err)
	k.settle(s)
	return nil
}

func (s *slice) scatter(data []byte) error {
	if err := s.transfer.checkLocal(); err != nil {
		return err
	}
	for _, r := range s.ranges {
		if !copyGuarded(s.transfer.local.Bytes()[r.Local:][:r.Length], data) {
			return errLocalFault
		}
		data = data[r.Length:]
	}
	return nil
}

// settle ends a slice that waits for nothing more. One that failed with its
// connection stays, to be taken back when that has ended.
func (k *connection) settle(s *slice) {
	if s.ops > 0 || s.awaitsAck || errors.Is(s.err, net.ErrClosed) {
		return
	}
	t := s.transfer
	switch {
	case s.err == nil:
		k.quota.adjust(s.cost(), time.Since(s.started))
		k.count(s)
		t.moved.Add(int64(s.size))
		t.losses, t.blocked = 0, 0
	case !s.copied && (!isLocal(s.err) || (!t.write && k.info.Capabilities.ReadNeedsRemoteWrite)):
		// The device cannot use the local memory: it cannot be pinned, or lacks the
		// remote right that this device wants of a Read's destination.
		t.copyOn |= 1 << k.index
		t.retry(s)
	default:
		t.err = cmp.Or(t.err, s.err)
	}
	k.remove(s)
	t.advance()
}

func (k *connection) remove(s *slice) {
	delete(k.slices, s.id)
	k.quota.used -= s.cost()
	s.transfer.inFlight--
	s.route.inFlight--
	k.closeIfUnused(s.route)
}

func (k *connection) carries(t *Transfer) bool {
	for _, s := range k.slices {
		if s.transfer == t {
			return true
		}
	}
	return false
}
