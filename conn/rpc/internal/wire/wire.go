// Package wire encodes the frames of calls, as docs/protocol.md lays them out. It does no I/O.
package wire

import (
	"encoding/binary"
	"errors"
	"math"
	"strings"
)

// Limits of the format.
const (
	MaxMethod     = 255
	MaxText       = 4096
	MaxTraceState = 512
	MaxBaggage    = 8192
	// MaxBody is the largest request, reply or message of a stream.
	MaxBody = math.MaxInt32
	// MaxHead is more than any other message has, and than a Call has before its body.
	MaxHead = 80 << 10
)

// HeaderSize covers the kind, a byte of flags or status, and a number.
const HeaderSize = 10

// Kind is what a frame is, or the message that it starts.
type Kind uint8

// The messages of a call.
const (
	KindCall Kind = iota + 1
	KindCancel
	KindReply
	KindFailure
	KindData
	KindEnd
	KindHeader
	KindTrailer
	KindWritten
	KindPull
	KindBulk
)

// The messages of a connection.
const (
	KindReady Kind = iota + 16
	KindGoAway
	KindFatal
	KindHello
)

// The frames that the multiplexer keeps to itself.
const (
	KindMore Kind = iota + 32
	KindCredit
	KindWindow
	KindFlight
	KindPing
	KindPong
)

// OfCall reports whether a message of this kind belongs to a call.
func (k Kind) OfCall() bool { return k >= KindCall && k <= KindBulk }

// split marks the kind of a frame that holds only the start of its message.
const split = 0x80

// Flags.
const (
	// Expired, on a Cancel, means that the deadline is the reason.
	Expired = 1
	// Detached, on a More, means that its bytes are the connection's next message.
	Detached = 1
)

// Status says why a call failed. It takes the place of a Failure's flags.
type Status uint8

// The statuses. From UnknownMethod on, the handler did not run.
const (
	Failed Status = iota + 1
	Panicked
	TooLarge
	Cancelled
	DeadlinePassed
	Exhausted

	UnknownMethod Status = iota + 122
	RequestTooLarge
	Overloaded
	ExpiredInQueue
)

// Refused reports whether the handler did not run, also for a status yet unknown.
func (s Status) Refused() bool { return s >= UnknownMethod }

var errShort = errors.New("a frame is cut short")

// Header starts every frame.
type Header struct {
	Kind  Kind
	Flags uint8
	// ID names a call. The frames of a connection have a number of their own here.
	ID uint64
}

// Last reports whether nothing that needs credit can follow this message in its direction.
func (h Header) Last() bool {
	return h.Kind == KindReply || h.Kind == KindCall && h.Flags&IsStream == 0
}

// Append appends the header of a frame that holds all of its message.
func (h Header) Append(b []byte) []byte {
	return binary.BigEndian.AppendUint64(append(b, byte(h.Kind), h.Flags), h.ID)
}

// AppendSplit appends the header of a frame that starts a message of size bytes.
func (h Header) AppendSplit(b []byte, size int) []byte {
	h.Kind |= split
	return binary.BigEndian.AppendUint32(h.Append(b), uint32(size))
}

// Parse returns a frame's bytes, and the size of the message that they start.
func Parse(frame []byte) (h Header, body []byte, size int, err error) {
	if len(frame) < HeaderSize {
		return h, nil, 0, errShort
	}
	h = Header{Kind(frame[0] &^ split), frame[1], binary.BigEndian.Uint64(frame[2:])}
	body = frame[HeaderSize:]
	if frame[0]&split == 0 {
		return h, body, len(body), nil
	}
	if len(body) < 4 {
		return h, nil, 0, errShort
	}
	size, body = int(binary.BigEndian.Uint32(body)), body[4:]
	if size <= len(body) || !h.Kind.OfCall() || h.Kind == KindBulk {
		return h, nil, 0, errors.New("a frame is marked as split, and cannot be")
	}
	return h, body, size, nil
}

// AppendNumber appends a field of Ready, Credit, Written, Pull or Bulk.
func AppendNumber(b []byte, n int64) []byte { return binary.BigEndian.AppendUint64(b, uint64(n)) }

// maxNumber leaves room to add two numbers.
const maxNumber = 1<<62 - 1

// CutNumber reads such a field.
func CutNumber(b []byte) (n int64, rest []byte, err error) {
	if len(b) < 8 {
		return 0, nil, errShort
	}
	return int64(min(binary.BigEndian.Uint64(b), maxNumber)), b[8:], nil
}

// Failure ends a call without a reply.
type Failure struct {
	Status Status
	Code   uint32
	Text   string
}

// Append appends what follows the header, with no more than MaxText of the text.
func (f Failure) Append(b []byte) []byte {
	return AppendText(binary.BigEndian.AppendUint32(b, f.Code), f.Text)
}

// ParseFailure reads what follows a Failure's header.
func ParseFailure(h Header, body []byte) (Failure, error) {
	if len(body) < 4 {
		return Failure{}, errShort
	}
	return Failure{Status(h.Flags), binary.BigEndian.Uint32(body), Text(body[4:])}, nil
}

// Text reads the text that ends a Failure or is all of a Fatal.
func Text(b []byte) string { return string(b[:min(len(b), MaxText)]) }

// AppendText appends such a text.
func AppendText(b []byte, text string) []byte {
	if len(text) > MaxText {
		text = strings.ToValidUTF8(text[:MaxText], "")
	}
	return append(b, text...)
}
