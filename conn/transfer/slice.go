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
	// loading means that its pages are being brought into memory first: ours, and then
	// with awaitsAck the server's.
	loading bool
	// abandoned means that its ranges have been given to another slice.
	abandoned bool
	age       time.Duration

	// ops counts the unfinished operations. Once they are posted it is for the loop
	// alone, and needs no lock.
	ops       int
	awaitsAck bool
	err       error
}

func (s *slice) cost() int { return s.size + len(s.ranges)*rangeCost }

// start sends a transfer's next slice.
func (k *connection) start(t *Transfer) {
	way := k.routes[t.binding.handle]
	s := &slice{id: k.client.nextSerial(), transfer: t, route: way, copied: len(way.keys) == 0 || k.mustCopy(t)}
	// A batch that one slice would hold is still shared among the links.
	share := max(minQuota, t.total/int64(len(k.client.links)))
	limit := int(min(share, int64(k.quota.sliceSize())))
	if s.copied {
		limit = min(limit, maxCopied)
	}
	t.take(s, limit)
	k.slices[s.id] = s
	way.inFlight++
	way.used = true
	if way.lent != nil {
		k.lent.MoveToBack(way.lent)
	}
	s.loading = true
	k.loading += s.cost()
	if !k.loadsLocally(t) || !k.loadLocally(s) {
		k.loadRemotely(s)
	}
}

func (k *connection) transmit(s *slice) {
	t := s.transfer
	s.started, t.wrote = time.Now(), t.write
	k.quota.used += s.cost()
	if s.copied {
		s.err = k.sendCopy(s)
	} else {
		s.err = k.post(s)
	}
	if isLocal(s.err) {
		k.settle(s)
	} else if s.err != nil {
		k.sendFailed(s.err)
	}
}

// request appends a Get, a Load or the start of a Put.
func (s *slice) request(of kind, b []byte) []byte {
	b = message{kind: of, id: s.id, ref: s.route.binding.handle, size: len(s.ranges)}.append(b)
	for _, r := range s.ranges {
		b = appendExtent(b, r)
	}
	return b
}

// opLists holds room for the arguments of one Post.
var opLists = sync.Pool{New: func() any { return new([maxExtents]conn.Op) }}

// post makes one operation of each run of ranges that is contiguous at the server.
func (k *connection) post(s *slice) error {
	t := s.transfer
	op := conn.Op{Kind: conn.OpRead, PassReads: true, Done: func(err error) { k.opDone(s, err) }}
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
	err := k.conn.Post(ops...)
	if err != nil {
		s.ops = 0
		return err
	}
	s.awaitsAck = t.write
	if t.write {
		k.send(message{kind: kindSync, id: s.id})
	} else {
		k.reading++
	}
	return nil
}

func (k *connection) opDone(s *slice, err error) {
	s.ops--
	if s.ops > 0 && err == nil {
		return
	}
	k.client.onLoop(func() {
		s.err = cmp.Or(s.err, err)
		if s.ops == 0 && !s.transfer.write {
			k.reading--
		}
		if errors.Is(err, net.ErrClosed) {
			k.up = false
		}
		k.settle(s)
	})
}

func (k *connection) sendCopy(s *slice) error {
	t := s.transfer
	err := t.checkLocal()
	if err != nil {
		return err
	}
	of := kindGet
	if t.write {
		of = kindPut
	}
	buffer := messageBuffers.Get().(*[maxMessage]byte)
	defer messageBuffers.Put(buffer)
	b := s.request(of, buffer[:0])
	for i := 0; t.write && i < len(s.ranges); i++ {
		r := s.ranges[i]
		if !copyGuarded(buffer[len(b):], t.local.Bytes()[r.Local:][:r.Length]) {
			return errLocalFault
		}
		b = b[:len(b)+r.Length]
	}
	err = k.trySend(b)
	s.awaitsAck = err == nil
	return err
}

func (k *connection) acknowledged(m message) error {
	s := k.slices[m.id]
	switch {
	case m.id == k.pinged:
		k.ponged = m.id
		return nil
	case s == nil || !s.awaitsAck:
		return violation("an Ack of no slice")
	case s.loading || s.abandoned:
		k.loaded(s)
		return nil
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
	err := s.transfer.checkLocal()
	if err != nil {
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
		now := time.Now()
		k.quota.adjust(s.cost(), now.Sub(s.started))
		k.quota.measure(s.cost(), s.started, now)
		k.count(s)
		t.moved.Add(int64(s.size))
		t.losses, t.blocked, t.rescued = 0, 0, false
		k.client.unmoved -= int64(s.size)
		k.client.progressed = true
	case !s.copied && (!isLocal(s.err) || (!t.write && k.info.Capabilities.ReadNeedsRemoteWrite)):
		// The device cannot use the local memory: it cannot be pinned, or lacks the
		// remote right that this device wants of a Read's destination.
		t.copyOn |= 1 << k.index
		t.retry(s)
	default:
		t.fail(s.err)
	}
	k.remove(s)
	t.advance()
}

func (k *connection) remove(s *slice) {
	delete(k.slices, s.id)
	if s.loading {
		k.loading -= s.cost()
	} else {
		k.quota.used -= s.cost()
	}
	if s.abandoned {
		k.abandoned--
	} else {
		s.transfer.inFlight--
	}
	s.route.inFlight--
	k.closeIfUnused(s.route)
}

func (k *connection) carries(t *Transfer) bool {
	for _, s := range k.slices {
		if s.transfer == t && !s.abandoned {
			return true
		}
	}
	return false
}
