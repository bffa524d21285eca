package messaging

import (
	"errors"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// A long delivery that wakes goroutines goes in parts, so that the peer can work on what
// the first of them send while the others run. A part costs a write, so it has a quarter
// of the messages or at least minPart, and is worthwhile only with minRest behind it.
const (
	partsPerDelivery = 4
	minPart          = 16
	minRest          = 12
)

// receiver is the state of the peer's direction. Data frames wait in arrived, each
// holding its credit, until they can be taken in. Messages then wait in ready.
type receiver struct {
	arrived, ready fifo.Queue[arrival]
	reassembly
	// packed counts the small messages in ready, and partLeft those that may yet be
	// delivered before giving way. That is negative once the delivery has.
	packed, partLeft int
	// pinned counts the frames that retained messages hold.
	pinned int
	// peerFlags are those of the latest frame.
	peerFlags wire.Flags
	// owesProgress means that a peer which is closing has yet to hear of our work.
	finArrived, owesProgress bool
}

// arrival is a data frame, or in ready also a large message.
type arrival struct {
	kind wire.Kind
	// delivered means that it has nothing left for the application.
	delivered bool
	// requestsClose marks a Packed frame that came without a message.
	requestsClose bool
	buffer        path.Buffer
	body          []byte
	pin           *pinnedFrame
	large         *largeMessage
}

// Violations by the peer.
var (
	errAfterFin  = errors.New("sent data after closing")
	errEarlyAck  = errors.New("acknowledged a close that was not sent")
	errOversized = errors.New("sent a message over the limit")
	errFragment  = errors.New("sent the fragments of a message out of turn")
	errLend      = errors.New("lent a message although Reads were not agreed")
)

// Frame implements path.Events. The status counts at once, whatever is paused.
func (s *Session) Frame(f *path.Frame) error {
	err := s.arrive(f)
	if err != nil {
		s.gate.Discard()
	}
	return err
}

func (s *Session) arrive(f *path.Frame) error {
	acked := f.Status.Flags&wire.FinAck != 0
	if f.Kind.IsData() {
		// Small messages that wait behind nothing are taken in at once.
		queue := &s.arrived
		if f.Kind == wire.Packed && queue.Len() == 0 && s.filling == nil && !s.gate.Discarding() && s.countRecords(f.Body) == nil {
			queue = &s.ready
		}
		a := queue.Extend()
		a.kind, a.buffer, a.body = f.Kind, f.Buffer, f.Body
		a.requestsClose = f.Kind == wire.Packed && len(f.Body) == 0
		if s.finArrived {
			return errAfterFin
		}
	}
	if acked && !s.finSent {
		return errEarlyAck
	}
	if (f.Status.Flags^s.peerFlags)&wire.Progress != 0 {
		s.progress++
	}
	s.sinceHeard, s.peerFlags = 0, f.Status.Flags
	s.finAcked, s.finArrived = s.finAcked || acked, s.finArrived || f.Kind == wire.Fin
	s.owner.Schedule()
	return s.noteFetched(f.Status.Fetched)
}

// Deliver takes in what has arrived, and hands over what the gate lets through in one turn.
func (s *Session) Deliver() {
	if s.arrived.Len()+s.ready.Len() == 0 {
		return
	}
	s.partLeft = max(minPart, s.packed/partsPerDelivery)
	for begun := false; !s.gate.Discarding(); {
		if s.ready.Len() > 0 && s.ready.Front().deliverable() {
			if !begun {
				begun = true
				s.queue.BeginDelivery()
			} else if s.queue.NextFrame() {
				s.path.Flush(path.Hints{Behind: true})
			}
			if s.deliverFirst() {
				continue
			}
		}
		if s.arrived.Len() == 0 || s.partLeft < 0 || s.gate.OutOfTime() {
			return
		}
		if taken, err := s.takeIn(s.arrived.Front()); err != nil {
			s.gate.Discard()
			s.owner.Failed(cause.Protocol(err))
		} else if !taken {
			return
		}
	}
}

func (a *arrival) deliverable() bool { return a.large == nil || a.large.complete() }

// takeIn moves the oldest frame on, unless it is part of a large message that must
// wait for memory.
func (s *Session) takeIn(a *arrival) (taken bool, err error) {
	if (a.kind == wire.More) != (s.filling != nil) {
		return false, errFragment
	}
	switch a.kind {
	case wire.Packed:
		if err := s.countRecords(a.body); err != nil {
			return false, err
		}
		fallthrough
	case wire.Fin:
		ready := s.ready.Extend()
		ready.kind, ready.buffer, ready.body, ready.requestsClose = a.kind, a.buffer, a.body, a.requestsClose
		s.arrived.Drop()
		return true, nil
	case wire.More:
		taken, err = s.fill(s.filling, a.body)
	default:
		taken, err = s.beginLarge(a)
	}
	if taken {
		s.path.Release(s.arrived.Pop().buffer)
	}
	return taken, err
}

func (s *Session) countRecords(body []byte) error {
	messages, size := 0, len(body)
	for ; len(body) > 0; messages++ {
		message, rest, ok := wire.NextRecord(body)
		if !ok {
			return wire.ErrRecord
		}
		if body = rest; len(message) > s.cfg.Limits.MaxMessage {
			return errOversized
		}
	}
	s.packed += messages
	s.countReceived(messages, size-messages*wire.RecordOverhead)
	return nil
}

func (s *Session) countReceived(messages, bytes int) {
	s.shared.Counters.MessagesReceived += int64(messages)
	s.shared.Counters.BytesReceived += int64(bytes)
	s.counters.Messages.Add(uint64(messages))
	s.counters.Bytes.Add(uint64(bytes))
}

// deliverFirst reports whether it got through the head of ready. It moves past each
// message before the application sees it, because that call may never return.
func (s *Session) deliverFirst() bool {
	switch a := s.ready.Front(); {
	case a.delivered:
	case a.requestsClose:
		a.delivered = true
		s.owner.CloseRequested()
	case a.kind == wire.Packed:
		for len(a.body) > 0 {
			if !s.gate.Open() || (s.partLeft == 0 && s.giveWay()) || !s.gate.Spend() {
				return false
			}
			s.noteIntake()
			s.packed, s.partLeft = s.packed-1, s.partLeft-1
			var message []byte
			message, a.body, _ = wire.NextRecord(a.body)
			s.owner.Message(message)
		}
	case a.kind == wire.Fin:
		a.delivered = true
		s.status.Flags |= wire.FinAck
		s.announce()
		s.owner.PeerClosed()
	case !s.gate.Open() || !s.gate.Spend():
		return false
	default:
		s.noteIntake()
		a.delivered = true
		s.owner.Message(a.large.buffer.Bytes[:a.large.size:a.large.size])
	}
	s.discard(s.ready.Front())
	s.ready.Drop()
	return true
}

// giveWay reports whether the delivery ends with this part. The last one never does.
func (s *Session) giveWay() bool {
	if s.partLeft = minPart; s.packed >= minRest && !s.gate.Ending() && s.owner.GiveWay() {
		s.partLeft = -1
	}
	return s.partLeft < 0
}

func (s *Session) discard(a *arrival) {
	switch {
	case a.large != nil:
		s.dropLarge(a.large)
	case a.pin != nil:
		a.pin.unref()
	default:
		s.path.Release(a.buffer)
	}
}
