package messaging

import (
	"errors"

	"github.com/rdmareactor/rdmareactor/conn/internal/backlog"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

// maxKeptFrames bounds the path memory that a loop's sessions hold between turns.
const maxKeptFrames = 32

// sender is the state of our direction.
type sender struct {
	// reserved is the frame that ReservePacked got.
	reserved []byte
	// keepsFrame means that the open frame counts in Shared.keptFrames.
	keepsFrame bool
	// lent counts the messages that the peer has yet to fetch, and fetched copies
	// its own count.
	lent    int
	fetched uint8
	// starved means that the path had no room for a frame in the last turn.
	starved           bool
	finSent, finAcked bool
}

func (s *Session) reserve(size int) []byte {
	body := s.path.Reserve(size)
	s.starved = body == nil
	return body
}

func (s *Session) commit(kind wire.Kind, body []byte) {
	s.noteData()
	s.path.Commit(kind, body)
}

// noteData comes before each data frame, whose header must no longer say Blocked.
func (s *Session) noteData() {
	s.progress++
	if s.sinceData = 0; s.status.Flags&wire.Blocked != 0 {
		s.status.Flags &^= wire.Blocked
		s.path.Announce(s.status)
	}
	s.sinceSent = 0
}

// OpenFrame implements backlog.Packer.
func (s *Session) OpenFrame(keep bool) []byte {
	if (keep && s.shared.keptFrames == maxKeptFrames) || s.awaitsReads() {
		return nil
	}
	body := s.path.Reserve(path.Ahead)
	if s.keepsFrame = keep && body != nil; s.keepsFrame {
		s.shared.keptFrames++
	}
	return body
}

// SealFrame implements backlog.Packer.
func (s *Session) SealFrame(frame backlog.Packed) {
	if s.keepsFrame {
		s.keepsFrame = false
		s.shared.keptFrames--
	}
	if frame.Messages == 0 {
		s.path.Cancel()
		return
	}
	s.countSent(frame.Messages, len(frame.Body)-frame.Messages*wire.RecordOverhead)
	s.commit(wire.Packed, frame.Body)
}

// ReservePacked implements backlog.Packer.
func (s *Session) ReservePacked(size int) bool {
	if s.awaitsReads() {
		return false
	}
	s.reserved = s.reserve(size)
	return s.reserved != nil
}

// SendPacked implements backlog.Packer.
func (s *Session) SendPacked(frame backlog.Packed) {
	frame.Body, s.reserved = append(s.reserved, frame.Body...), nil
	s.SealFrame(frame)
}

func (s *Session) countSent(messages, bytes int) {
	s.shared.Counters.MessagesSent += int64(messages)
	s.shared.Counters.BytesSent += int64(bytes)
}

// SendOp implements backlog.Sink.
func (s *Session) SendOp(op *path.Op) bool {
	switch {
	case op.Kind == path.RequestClose:
		return s.sendEmpty(wire.Packed)
	case op.Kind != path.Send && s.oneSided == nil:
		// That leaves Flush, and everything before it has been copied.
		return true
	case op.Kind != path.Send:
		return s.oneSided.Post(op)
	case op.Started || s.oneSided == nil:
	case !s.oneSided.Prepare(op):
		return false
	case op.Err != nil:
		return true
	case s.worthLending(op):
		// After an error, such as the locked-memory limit, it can still be split.
		if lent, err := s.lend(op); err == nil {
			return lent
		}
		op.Split = true
	}
	for !op.Started || op.Posted < op.Size {
		if !s.sendFragment(op) {
			return false
		}
	}
	return true
}

// sendEmpty sends a data frame without a body, if it can.
func (s *Session) sendEmpty(kind wire.Kind) bool {
	if s.awaitsReads() {
		return false
	}
	body := s.reserve(0)
	if body != nil {
		s.commit(kind, body)
	}
	return body != nil
}

// awaitsReads holds back a message, which may tell the peer to reuse what they read.
func (s *Session) awaitsReads() bool { return s.oneSided != nil && s.oneSided.Reading() }

// sendFragment fills one frame of a message, from its header and then its slices.
func (s *Session) sendFragment(op *path.Op) bool {
	limits, first := s.cfg.Limits, !op.Started
	// The frame's own bytes take one segment. Where that is all, slices are copied.
	gathers := s.oneSided != nil && limits.Segments > 1 && len(op.Local) > 0
	size := wire.SizeOverhead + op.Size - op.Posted
	if gathers {
		size = max(size, limits.FrameBody)
	}
	body := s.reserveFor(op, size)
	if body == nil {
		return false
	}
	kind := wire.More
	if first && wire.RecordOverhead+op.Size <= limits.FrameBody && (!gathers || len(op.Local) < limits.Segments) {
		kind, body = wire.Packed, wire.AppendRecordLength(body, op.Size)
	} else if first {
		kind, body = wire.First, wire.AppendSize(body, op.Size)
	}
	body = append(body, op.TakeHeader(cap(body)-len(body))...)
	for !gathers && op.Posted < op.Size && len(body) < cap(body) {
		body = append(body, op.TakeSlice(cap(body)-len(body)).Bytes()...)
	}
	if s.oneSided == nil {
		s.commit(kind, body)
		return true
	}
	s.noteData()
	s.oneSided.CommitOp(kind, body, op, cap(body)-len(body))
	return true
}

// reserveFor reserves a frame and starts the op, unless its caller has given up.
func (s *Session) reserveFor(op *path.Op, size int) []byte {
	body := s.reserve(size)
	switch {
	case body == nil || op.Started:
	case op.Start():
		s.countSent(1, op.Size)
	default:
		s.path.Cancel()
		return nil
	}
	return body
}

func (s *Session) worthLending(op *path.Op) bool {
	return s.cfg.LendFrom > 0 && op.Size >= s.cfg.LendFrom && !op.Invalidate && !op.Split &&
		(len(op.Local) == 0 || (len(op.Header) <= wire.MaxPrefix && len(op.Local) <= wire.MaxPieces))
}

var errUnconfined = errors.New("a window would reach more than the message")

// lend exposes each part of a message and tells the peer to read them.
func (s *Session) lend(op *path.Op) (lent bool, err error) {
	parts, prefix := op.Local, op.Header
	for _, part := range parts {
		if !s.cfg.Limits.Confines(part) {
			return false, errUnconfined
		}
	}
	if len(parts) == 0 {
		op.Copy.Scrub()
		s.shared.whole[0] = path.Slice{Region: op.Copy.Region(), Length: op.Size}
		parts, prefix = s.shared.whole[:], nil
		defer clear(parts)
	}
	if ok, err := s.oneSided.CanExpose(parts); !ok || s.lent == wire.MaxLends {
		return false, err
	}
	body := s.reserveFor(op, wire.LendSize(len(prefix), len(parts)))
	if body == nil {
		return false, nil
	}
	body = wire.AppendLend(body, prefix, s.oneSided.Expose(op, parts, s.shared.pieces[:0]))
	op.Posted = op.Size
	s.noteData()
	s.oneSided.CommitOp(wire.Lend, body, op, 0)
	s.lent++
	s.counters.Lent.Add(1)
	return true, nil
}

var errFetched = errors.New("claimed to have fetched a message that was not lent")

// noteFetched ends the loans of the messages that the peer has read.
func (s *Session) noteFetched(count uint8) error {
	if int(count-s.fetched) > s.lent {
		return errFetched
	}
	for ; s.fetched != count; s.fetched++ {
		s.lent, s.sinceData = s.lent-1, 0
		s.progress++
		s.oneSided.Withdraw()
	}
	return nil
}
