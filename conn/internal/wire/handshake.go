// Package wire is the codec of managed connections, as docs/protocol.md lays it
// out. Integers are big-endian. Decoders accept any bytes without panicking.
package wire

import (
	"encoding/binary"
	"errors"
	"time"

	"go.opentelemetry.io/otel/trace"
)

// The versions of the protocol. A hello offers the newest that the dialler has a use
// for, and the welcome names that or the listener's newest, if it is older.
const (
	Version1 = 1
	// Version2 adds features that a flag offers and accepts, such as racing.
	Version2 = 2
	// Version is the newest.
	Version = Version2
)

// Sizes in the handshake, which fit InfiniBand's 56, 196 and 148 bytes.
const (
	MaxHelloData   = 16
	MaxWelcomeData = 128
	MaxReason      = 128

	termsSize   = 16
	traceSize   = 24
	refusalSize = 7

	MinFrameSize = 1 << 10
	MaxFrameSize = 64 << 10

	// HeartbeatUnit is the resolution of Terms.Heartbeat.
	HeartbeatUnit = 100 * time.Millisecond
)

const (
	magic0, magic1 = 'R', 'x'

	kindHello   = 1
	kindWelcome = 2
	kindRefusal = 3
	kindResume  = 4

	flagReads        = 1 << 0
	flagSampled      = 1 << 1
	flagRacing       = 1 << 2
	flagTLS          = 1 << 3
	flagResumable    = 1 << 4
	flagCommits      = 1 << 5
	flagSharedMemory = 1 << 6
	flagAnswers      = 1 << 7
	flagFinal        = 1 << 0
)

// ErrForeign means that private data is not this protocol's.
var ErrForeign = errors.New("the peer does not speak the managed protocol")

// Terms are what one side offers, in a hello or a welcome.
type Terms struct {
	Version uint8
	// Reads means that the side will fetch lent messages by RDMA Read.
	Reads bool
	// Answers means that the side acknowledges each Update at once, if the other does too.
	Answers bool
	// Racing means that the hello is one of several that have the same Trace, and that
	// the first frame commits the connection. A welcome repeats it. It needs Version2.
	Racing bool
	// Commits asks for the same rule in a hello that is the only one. A welcome agrees
	// with Racing. It needs Version2.
	Commits bool
	// SharedMemory means that the side takes part in offers of it. It needs Version2.
	SharedMemory bool
	// TLS means that the frames carry it, and Resumable that the connection may go on
	// over another link. Both need Version2.
	TLS, Resumable bool
	// Ticket is in a welcome that is Resumable. A hello that has one asks to resume, and
	// has no Trace or Data.
	Ticket *Ticket
	// FrameSize is the size of its receive buffers.
	FrameSize int
	// MaxMessage is the largest message that it takes.
	MaxMessage int
	// Credits is the number of data frames that it takes at first.
	Credits int
	// Heartbeat is its maximum time without a frame; zero is no limit.
	Heartbeat time.Duration
	// Trace is the dialler's span. A welcome has none.
	Trace trace.SpanContext
	Data  []byte
}

// Hello encodes a dialler's terms.
func (t Terms) Hello() []byte {
	if t.Ticket != nil {
		t.Trace, t.Data = trace.SpanContext{}, nil
		return t.Ticket.appendTo(t.fixed(kindResume))
	}
	traceID, spanID := t.Trace.TraceID(), t.Trace.SpanID()
	return append(append(append(t.fixed(kindHello), traceID[:]...), spanID[:]...), t.Data...)
}

// Welcome encodes a listener's terms.
func (t Terms) Welcome() []byte {
	b := append(t.fixed(kindWelcome), t.Data...)
	if t.Resumable {
		b = t.Ticket.appendTo(b)
	}
	return b
}

func (t Terms) fixed(kind byte) []byte {
	b := append(make([]byte, 0, termsSize+traceSize+len(t.Data)), magic0, magic1, t.Version, kind,
		bit(t.Reads, flagReads)|bit(t.Trace.IsSampled(), flagSampled)|bit(t.Racing, flagRacing)|bit(t.Commits, flagCommits)|
			bit(t.TLS, flagTLS)|bit(t.Resumable, flagResumable)|bit(t.SharedMemory, flagSharedMemory)|bit(t.Answers, flagAnswers),
		byte(len(t.Data)))
	b = binary.BigEndian.AppendUint16(b, uint16(t.FrameSize-1))
	b = binary.BigEndian.AppendUint32(b, uint32(t.MaxMessage))
	b = binary.BigEndian.AppendUint16(b, uint16(t.Credits))
	return binary.BigEndian.AppendUint16(b, uint16((t.Heartbeat+HeartbeatUnit-1)/HeartbeatUnit))
}

// ParseHello decodes a hello, which may be padded. Its Data aliases b.
func ParseHello(b []byte) (Terms, error) {
	if ours(b, kindResume, termsSize) && b[2] >= Version2 {
		t, err := parseTerms(b, kindResume, termsSize, 0)
		if err == nil {
			t.Racing = true
			t.Ticket, err = parseTicket(b[termsSize:])
		}
		return t, err
	}
	t, err := parseTerms(b, kindHello, termsSize+traceSize, MaxHelloData)
	if err != nil {
		return t, err
	}
	t.Trace = trace.NewSpanContext(trace.SpanContextConfig{
		TraceID:    trace.TraceID(b[termsSize:]),
		SpanID:     trace.SpanID(b[termsSize+16:]),
		TraceFlags: trace.TraceFlags(0).WithSampled(b[4]&flagSampled != 0),
		Remote:     true,
	})
	return t, nil
}

// ParseWelcome decodes a welcome, which may be padded. Its Data aliases b.
func ParseWelcome(b []byte) (Terms, error) {
	t, err := parseTerms(b, kindWelcome, termsSize, MaxWelcomeData)
	if err == nil && t.Resumable {
		t.Ticket, err = parseTicket(b[termsSize+len(t.Data):])
	}
	return t, err
}

func ours(b []byte, kind byte, size int) bool {
	return len(b) >= size && b[0] == magic0 && b[1] == magic1 && b[2] != 0 && b[3] == kind
}

func parseTerms(b []byte, kind byte, dataAt, maxData int) (Terms, error) {
	if !ours(b, kind, dataAt) {
		return Terms{}, ErrForeign
	}
	t := Terms{
		Version:      b[2],
		Reads:        b[4]&flagReads != 0,
		Answers:      b[4]&flagAnswers != 0,
		Racing:       b[2] >= Version2 && b[4]&flagRacing != 0,
		Commits:      b[2] >= Version2 && b[4]&flagCommits != 0,
		SharedMemory: b[2] >= Version2 && b[4]&flagSharedMemory != 0,
		TLS:          b[2] >= Version2 && b[4]&flagTLS != 0,
		Resumable:    b[2] >= Version2 && b[4]&flagResumable != 0,
		FrameSize:    int(binary.BigEndian.Uint16(b[6:])) + 1,
		MaxMessage:   int(min(binary.BigEndian.Uint32(b[8:]), 1<<31-1)),
		Credits:      int(binary.BigEndian.Uint16(b[12:])),
		Heartbeat:    time.Duration(binary.BigEndian.Uint16(b[14:])) * HeartbeatUnit,
	}
	dataSize := int(b[5])
	if dataSize > maxData || dataAt+dataSize > len(b) || t.FrameSize < MinFrameSize || t.Credits == 0 {
		return Terms{}, errors.New("the peer's handshake has impossible sizes")
	}
	t.Data = b[dataAt : dataAt+dataSize : dataAt+dataSize]
	return t, nil
}

// Cause is why a listener refused. Diallers treat unknown ones like ByApplication.
type Cause uint8

// The causes.
const (
	ByApplication Cause = iota
	Paused
	Full
	Closing
	BadHandshake
	// Superseded goes only to a racing hello: another of its dial has won.
	Superseded
	// TLSMismatch means that only one end has TLS.
	TLSMismatch
	// Unknown and Closed go only to a hello with a ticket. With Closed, the connection
	// has ended cleanly, and the reason is the token of ClosedEpoch.
	Unknown
	Closed
)

// Refusal is the private data of a reject.
type Refusal struct {
	Cause Cause
	// Final means that asking again is no use.
	Final  bool
	Reason string
}

// ByApplication reports whether the refusal is, or must be taken for, the application's.
func (r Refusal) ByApplication() bool { return r.Cause == ByApplication || r.Cause > Closed }

// Encode cuts the reason to MaxReason bytes. Every dialler can read the result.
func (r Refusal) Encode() []byte {
	reason := r.Reason[:min(len(r.Reason), MaxReason)]
	return append([]byte{magic0, magic1, Version1, kindRefusal, bit(r.Final, flagFinal), byte(len(reason)), byte(r.Cause)}, reason...)
}

// ParseRefusal decodes a refusal, which may be padded.
func ParseRefusal(b []byte) (Refusal, error) {
	if !ours(b, kindRefusal, refusalSize) || b[5] > MaxReason || refusalSize+int(b[5]) > len(b) {
		return Refusal{}, ErrForeign
	}
	return Refusal{Cause(b[6]), b[4]&flagFinal != 0, string(b[refusalSize : refusalSize+int(b[5])])}, nil
}

func bit(set bool, mask byte) byte {
	if set {
		return mask
	}
	return 0
}
