package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// Sizes in a frame.
const (
	HeaderSize = 12
	// RecordOverhead precedes each message of a Packed frame.
	RecordOverhead = 2
	// SizeOverhead precedes the bytes of a First frame.
	SizeOverhead = 4
	// MaxPieces and MaxPrefix keep a Lend frame within MinFrameSize.
	MaxPieces = 32
	MaxPrefix = 256
	// MaxLends is how many lent messages may be unfetched.
	MaxLends = 8

	pieceSize = 16
)

// Kind is what a frame carries. The first five are data frames, which cost a
// credit and are handled in order.
type Kind uint8

// The kinds.
const (
	Packed Kind = iota + 1 // whole messages, each after its length; with none, a request for Fin
	First                  // a large message's size and first bytes
	More                   // its next bytes
	Lend                   // a large message for the receiver to Read
	Fin                    // the end of this direction
	Update                 // only a header; one may be unacknowledged
	Reply                  // only a header, which acknowledges an Update
)

// IsData reports whether the frame costs a credit.
func (k Kind) IsData() bool { return k <= Fin }

// Flags describe the sender as it is now. Receivers ignore unknown ones.
type Flags uint8

// The flags.
const (
	// Starved means that the sender has had to wait for credit.
	Starved Flags = 1 << iota
	// Blocked means that it waits for credit while its own delivery is paused.
	Blocked
	// FinAck means that it has delivered everything up to the peer's Fin.
	FinAck
	// WantsProgress means that its close is taking long.
	WantsProgress
	// Progress changes whenever it has got on with the data of a peer that wants to know.
	Progress
)

// Header starts every frame. Its counts are cumulative, and wrap. Copying several fields
// at once that were just written stalls the processor, so it goes by pointer, and bytes
// that are neighbours on the wire are apart here.
type Header struct {
	Kind Kind
	// UpdatesSeen counts the peer's Update frames.
	UpdatesSeen uint8
	// Limit is how many credits the peer has been granted.
	Limit uint32
	Flags Flags
	// Spent is how many credits the sender has used or handed back.
	Spent uint32
	// LendsDone counts the peer's lent messages that have been fetched.
	LendsDone uint8
}

// Put writes the header to the start of b.
func (h *Header) Put(b []byte) {
	_ = b[HeaderSize-1]
	b[0], b[1], b[2], b[3] = byte(h.Kind), byte(h.Flags), h.UpdatesSeen, h.LendsDone
	binary.BigEndian.PutUint32(b[4:], h.Limit)
	binary.BigEndian.PutUint32(b[8:], h.Spent)
}

// Errors of Parse.
var (
	errShortFrame = errors.New("sent a frame that has no room for its header")
	errKind       = errors.New("sent a frame of an unknown kind")
)

// Parse reads a frame's header, which its body follows.
func (h *Header) Parse(b []byte) error {
	if len(b) < HeaderSize {
		return errShortFrame
	}
	h.Kind, h.Flags, h.UpdatesSeen, h.LendsDone = Kind(b[0]), Flags(b[1]), b[2], b[3]
	h.Limit, h.Spent = binary.BigEndian.Uint32(b[4:]), binary.BigEndian.Uint32(b[8:])
	if h.Kind < Packed || h.Kind > Reply {
		return errKind
	}
	return nil
}

// AppendRecord adds a message to the body of a Packed frame.
func AppendRecord(body, message []byte) []byte {
	return append(AppendRecordLength(body, len(message)), message...)
}

// AppendRecordLength starts a record whose bytes follow separately.
func AppendRecordLength(body []byte, n int) []byte {
	return binary.BigEndian.AppendUint16(body, uint16(n))
}

// ErrRecord means that a Packed frame ends inside a message.
var ErrRecord = errors.New("a packed message runs past the end of its frame")

// CountRecords checks the body of a Packed frame, and returns the number of its messages
// and the size of the largest.
func CountRecords(body []byte) (messages, largest int, err error) {
	at := 0
	for ; at+RecordOverhead <= len(body); messages++ {
		size := int(body[at])<<8 | int(body[at+1])
		at, largest = at+RecordOverhead+size, max(largest, size)
	}
	if at != len(body) {
		return 0, 0, ErrRecord
	}
	return messages, largest, nil
}

// RecordAt returns the message at an offset in a body that has been checked, and the offset
// of the next. Its capacity ends with it, so appending to it cannot reach that one.
func RecordAt(body []byte, at int) (message []byte, next int) {
	start := at + RecordOverhead
	next = start + (int(body[at])<<8 | int(body[at+1]))
	return body[start:next:next], next
}

// AppendSize starts the body of a First frame.
func AppendSize(body []byte, size int) []byte {
	return binary.BigEndian.AppendUint32(body, uint32(size))
}

// Piece is a run of a lent message in the sender's memory.
type Piece struct {
	Addr        uint64
	Key, Length uint32
}

// AppendLend makes the body of a Lend frame: the message is prefix and pieces.
func AppendLend(body, prefix []byte, pieces []Piece) []byte {
	size := len(prefix)
	for _, p := range pieces {
		size += int(p.Length)
	}
	body = append(AppendSize(body, size), byte(len(pieces)))
	for _, p := range pieces {
		body = binary.BigEndian.AppendUint64(body, p.Addr)
		body = binary.BigEndian.AppendUint32(body, p.Key)
		body = binary.BigEndian.AppendUint32(body, p.Length)
	}
	return append(body, prefix...)
}

// Large is the start of a large message.
type Large struct {
	Size int
	// Prefix is the part that came in the frame.
	Prefix []byte
	pieces []byte
}

// Pieces counts the pieces of a lent message.
func (l Large) Pieces() int { return len(l.pieces) / pieceSize }

// Piece returns the i-th piece.
func (l Large) Piece(i int) Piece {
	b := l.pieces[i*pieceSize:]
	return Piece{binary.BigEndian.Uint64(b), binary.BigEndian.Uint32(b[8:]), binary.BigEndian.Uint32(b[12:])}
}

var errLarge = errors.New("a large message's parts do not add up to its size")

// ParseLarge decodes the body of a First or Lend frame.
func ParseLarge(kind Kind, body []byte, maxMessage int) (Large, error) {
	if len(body) < SizeOverhead {
		return Large{}, errLarge
	}
	size := binary.BigEndian.Uint32(body)
	if uint64(size) > uint64(maxMessage) {
		return Large{}, fmt.Errorf("announced a message of %d bytes; the limit is %d", size, maxMessage)
	}
	l := Large{Size: int(size), Prefix: body[SizeOverhead:]}
	if kind == First {
		if len(l.Prefix) > l.Size {
			return Large{}, errLarge
		}
		return l, nil
	}
	if len(l.Prefix) == 0 || l.Prefix[0] == 0 || l.Prefix[0] > MaxPieces || len(l.Prefix) < 1+int(l.Prefix[0])*pieceSize {
		return Large{}, errLarge
	}
	end := 1 + int(l.Prefix[0])*pieceSize
	l.pieces, l.Prefix = l.Prefix[1:end], l.Prefix[end:]
	total := uint64(len(l.Prefix))
	for i := range l.Pieces() {
		if l.Piece(i).Length == 0 {
			return Large{}, errLarge
		}
		total += uint64(l.Piece(i).Length)
	}
	if total != uint64(size) {
		return Large{}, errLarge
	}
	return l, nil
}

// LendSize is the length of what AppendLend appends.
func LendSize(prefix, pieces int) int { return SizeOverhead + 1 + pieces*pieceSize + prefix }
