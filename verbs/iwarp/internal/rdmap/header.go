// Package rdmap encodes the headers of DDP (RFC 5041) and RDMAP (RFC 5040),
// which share their first bytes. A header here begins with MPA's length field,
// as it does inside a Terminate.
package rdmap

import "encoding/binary"

// Opcode is the kind of a message.
type Opcode uint8

// The opcodes.
const (
	OpWrite Opcode = iota
	OpReadRequest
	OpReadResponse
	OpSend
	OpSendInvalidate
	OpSendSolicited
	OpSendSolicitedInvalidate
	OpTerminate
)

// SendOpcode picks among the four kinds of Send.
func SendOpcode(solicited, invalidate bool) Opcode {
	op := OpSend
	if solicited {
		op = OpSendSolicited
	}
	if invalidate {
		op++
	}
	return op
}

// Tagged reports whether the message names the memory that it goes to.
func (op Opcode) Tagged() bool { return op == OpWrite || op == OpReadResponse }

// Solicited reports whether the message is a Send with a solicited event.
func (op Opcode) Solicited() bool { return op == OpSendSolicited || op == OpSendSolicitedInvalidate }

// Invalidates reports whether the message is a Send with Invalidate.
func (op Opcode) Invalidates() bool { return op == OpSendInvalidate || op == OpSendSolicitedInvalidate }

func (op Opcode) queue() uint32 {
	switch op {
	case OpReadRequest:
		return 1
	case OpTerminate:
		return 2
	default:
		return 0
	}
}

// Sizes on the wire.
const (
	// PrefixSize is how much of a header tells its size.
	PrefixSize      = 4
	TaggedSize      = 16
	UntaggedSize    = 20
	ReadRequestSize = 28
)

const (
	flagTagged   = 0x80
	flagLast     = 0x40
	ddpVersion   = 0x01
	ddpMask      = 0x03
	rdmapVersion = 0x40
	rdmapMask    = 0xC0
	opcodeMask   = 0x0F
	lastQueue    = 2
	lengthSize   = 2
)

// Header starts every segment of a message.
type Header struct {
	// Offset is the tagged offset, or the offset in an untagged message.
	Offset uint64
	// STag names tagged memory, or what a Send invalidates.
	STag uint32
	// MSN numbers the untagged messages of one queue, from 1.
	MSN uint32
	// Payload counts the bytes of this segment that follow the header.
	Payload int
	Op      Opcode
	Last    bool
}

// Append adds the encoded header to b.
func (h *Header) Append(b []byte) []byte {
	control := ddpVersion<<8 | rdmapVersion | uint32(h.Op)
	if h.Last {
		control |= flagLast << 8
	}
	if h.Op.Tagged() {
		control |= flagTagged<<8 | uint32(TaggedSize-lengthSize+h.Payload)<<16
		b = binary.BigEndian.AppendUint64(b, uint64(control)<<32|uint64(h.STag))
		return binary.BigEndian.AppendUint64(b, h.Offset)
	}
	control |= uint32(UntaggedSize-lengthSize+h.Payload) << 16
	b = binary.BigEndian.AppendUint64(b, uint64(control)<<32|uint64(h.STag))
	b = binary.BigEndian.AppendUint64(b, uint64(h.Op.queue())<<32|uint64(h.MSN))
	return binary.BigEndian.AppendUint32(b, uint32(h.Offset))
}

// HeaderSize tells from a header's first PrefixSize bytes how many Parse needs.
// For a segment too short to hold its header, that is no more.
func HeaderSize(prefix []byte) int {
	size := UntaggedSize
	if prefix[2]&flagTagged != 0 {
		size = TaggedSize
	}
	if lengthSize+int(binary.BigEndian.Uint16(prefix)) < size {
		return PrefixSize
	}
	return size
}

// Parse decodes b, which has the length that HeaderSize gave.
func (h *Header) Parse(b []byte) Fault {
	if len(b) < TaggedSize {
		return BadMessage
	}
	tagged := b[2]&flagTagged != 0
	h.Op, h.Last = Opcode(b[3]&opcodeMask), b[2]&flagLast != 0
	h.Payload = lengthSize + int(binary.BigEndian.Uint16(b)) - len(b)
	h.STag = binary.BigEndian.Uint32(b[4:])
	var queue uint32
	if tagged {
		h.MSN, h.Offset = 0, binary.BigEndian.Uint64(b[8:])
	} else {
		queue = binary.BigEndian.Uint32(b[8:])
		h.MSN, h.Offset = binary.BigEndian.Uint32(b[12:]), uint64(binary.BigEndian.Uint32(b[16:]))
	}
	switch {
	case b[2]&ddpMask != ddpVersion && tagged:
		return TaggedVersion
	case b[2]&ddpMask != ddpVersion:
		return UntaggedVersion
	case queue > lastQueue:
		return BadQueue
	case b[3]&rdmapMask != rdmapVersion:
		return BadVersion
	case h.Op > OpTerminate, h.Op.Tagged() != tagged:
		return BadOpcode
	case queue != h.Op.queue():
		return BadQueue
	}
	return None
}

// ReadRequest is the payload of OpReadRequest.
type ReadRequest struct {
	SinkOffset, SourceOffset   uint64
	SinkSTag, SourceSTag, Size uint32
}

// Append adds the encoded request to b.
func (r *ReadRequest) Append(b []byte) []byte {
	b = binary.BigEndian.AppendUint32(b, r.SinkSTag)
	b = binary.BigEndian.AppendUint64(b, r.SinkOffset)
	b = binary.BigEndian.AppendUint32(b, r.Size)
	b = binary.BigEndian.AppendUint32(b, r.SourceSTag)
	return binary.BigEndian.AppendUint64(b, r.SourceOffset)
}

// ParseReadRequest decodes the first ReadRequestSize bytes of b.
func ParseReadRequest(b []byte) ReadRequest {
	return ReadRequest{
		SinkSTag:     binary.BigEndian.Uint32(b),
		SinkOffset:   binary.BigEndian.Uint64(b[4:]),
		Size:         binary.BigEndian.Uint32(b[12:]),
		SourceSTag:   binary.BigEndian.Uint32(b[16:]),
		SourceOffset: binary.BigEndian.Uint64(b[20:]),
	}
}
