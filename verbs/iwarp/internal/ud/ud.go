// Package ud encodes the packets that carry the datagram service over UDP:
//
//	0  "RD"
//	2  version, 1
//	3  kind
//	4  QP number, 32 bits, big-endian
//	8  except in data: the token that pairs an answer with its request, 64 bits
//
// The payload or the private data follows.
package ud

import "encoding/binary"

// Kind is what a packet is for.
type Kind uint8

// The kinds.
const (
	Data Kind = iota
	SolicitedData
	Request
	Accept
	Reject
	NoListener
)

const (
	prefix   = "RD\x01"
	dataSize = 8
	// MaxHeader is the size of the longest header.
	MaxHeader = dataSize + 8
)

// Packet is one UDP payload.
type Packet struct {
	Kind Kind
	// QP is the sender's, or in an Accept the one to send to.
	QP      uint32
	Token   uint64
	Payload []byte
}

// Append adds the encoded packet to b.
func (p Packet) Append(b []byte) []byte {
	b = binary.BigEndian.AppendUint32(append(append(b, prefix...), byte(p.Kind)), p.QP)
	if p.Kind >= Request {
		b = binary.BigEndian.AppendUint64(b, p.Token)
	}
	return append(b, p.Payload...)
}

// Parse decodes a packet of this version. The payload is part of b.
func Parse(b []byte) (p Packet, ok bool) {
	if len(b) < dataSize || string(b[:len(prefix)]) != prefix {
		return p, false
	}
	p = Packet{Kind: Kind(b[3]), QP: binary.BigEndian.Uint32(b[4:]), Payload: b[dataSize:]}
	if p.Kind < Request {
		return p, true
	}
	if p.Kind > NoListener || len(b) < MaxHeader {
		return Packet{}, false
	}
	p.Token, p.Payload = binary.BigEndian.Uint64(b[dataSize:]), b[MaxHeader:]
	return p, true
}
