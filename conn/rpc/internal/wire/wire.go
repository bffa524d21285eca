// Package wire encodes the frames of docs/rpc.md. Each is one message of a managed
// connection. It does no I/O.
package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
)

// Limits of the format.
const (
	MaxMethod     = 255
	MaxText       = 4096
	MaxTraceState = 512
)

// HeaderSize covers the kind, a byte of flags or status, and a number.
const HeaderSize = 10

// Kind is a frame's first byte.
type Kind uint8

// The kinds.
const (
	KindCall Kind = iota + 1
	KindCancel
	KindReply
	KindFailure
	KindReady
	KindGoAway
	KindFatal
	KindData
	KindEnd
	KindCredit
	KindHeader
	KindTrailer
)

// Status says why a call failed.
type Status uint8

// The statuses. From UnknownMethod on, the handler did not run.
const (
	Failed Status = iota + 1
	Panicked
	ReplyTooLarge
	Cancelled
	Expired
	Exhausted

	UnknownMethod Status = iota + 122
	RequestTooLarge
	Overloaded
	ExpiredInQueue
)

// Refused reports whether the handler did not run, also for a status yet unknown.
func (s Status) Refused() bool { return s >= UnknownMethod }

const (
	flagExpired = 1
	flagWritten = 1
)

var errShort = errors.New("a frame is cut short")

// Header starts every frame.
type Header struct {
	Kind  Kind
	Flags uint8
	// ID names a call. In Ready it is the largest request.
	ID uint64
}

func (h Header) append(b []byte) []byte {
	return binary.BigEndian.AppendUint64(append(b, byte(h.Kind), h.Flags), h.ID)
}

// Parse splits a frame.
func Parse(frame []byte) (h Header, rest []byte, err error) {
	if len(frame) < HeaderSize {
		return h, nil, errShort
	}
	return Header{Kind(frame[0]), frame[1], binary.BigEndian.Uint64(frame[2:])}, frame[HeaderSize:], nil
}

// AppendCancel appends a Cancel; expired means that the deadline is the reason.
func AppendCancel(b []byte, id uint64, expired bool) []byte {
	h := Header{Kind: KindCancel, ID: id}
	if expired {
		h.Flags = flagExpired
	}
	return h.append(b)
}

// Expired reads a Cancel's reason.
func (h Header) Expired() bool { return h.Flags&flagExpired != 0 }

// AppendReply appends a Reply; written bytes are in the call's buffer.
func AppendReply(b []byte, id, written uint64, body []byte) []byte {
	if written == 0 {
		return append(Header{KindReply, 0, id}.append(b), body...)
	}
	return append(binary.BigEndian.AppendUint64(Header{KindReply, flagWritten, id}.append(b), written), body...)
}

// ParseReply reads what follows a Reply's header.
func ParseReply(h Header, rest []byte) (written uint64, body []byte, err error) {
	switch {
	case h.Flags == 0:
		return 0, rest, nil
	case h.Flags != flagWritten:
		return 0, nil, fmt.Errorf("a reply has unknown flags %#x", h.Flags)
	case len(rest) < 8:
		return 0, nil, errShort
	}
	return binary.BigEndian.Uint64(rest), rest[8:], nil
}

// Failure ends a call without a reply.
type Failure struct {
	Status Status
	Code   uint32
	Text   string
}

// Append appends the frame, with no more than MaxText of the text.
func (f Failure) Append(b []byte, id uint64) []byte {
	b = Header{KindFailure, uint8(f.Status), id}.append(b)
	return append(binary.BigEndian.AppendUint32(b, f.Code), clip(f.Text)...)
}

// ParseFailure reads what follows a Failure's header.
func ParseFailure(h Header, rest []byte) (Failure, error) {
	if len(rest) < 4 {
		return Failure{}, errShort
	}
	return Failure{Status(h.Flags), binary.BigEndian.Uint32(rest), Text(rest[4:])}, nil
}

// Text reads the text that ends a Failure or is all of a Fatal.
func Text(b []byte) string { return string(b[:min(len(b), MaxText)]) }

func clip(text string) string {
	if len(text) <= MaxText {
		return text
	}
	return strings.ToValidUTF8(text[:MaxText], "")
}

// AppendReady appends the frame that lets a client start calling.
func AppendReady(b []byte, maxRequest int) []byte {
	return Header{Kind: KindReady, ID: uint64(maxRequest)}.append(b)
}

// AppendGoAway appends the frame that asks a client to finish and close.
func AppendGoAway(b []byte) []byte { return Header{Kind: KindGoAway}.append(b) }

// AppendFatal appends the frame that tells a client which rule it broke.
func AppendFatal(b []byte, text string) []byte {
	return append(Header{Kind: KindFatal}.append(b), clip(text)...)
}
