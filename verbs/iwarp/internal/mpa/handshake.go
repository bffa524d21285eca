// Package mpa encodes MPA, the layer that frames iWARP on a TCP stream: the
// handshake and FPDUs of RFC 5044, and the enhanced handshake of RFC 6581.
package mpa

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// Kind tells a request from a reply, by the key that starts it.
type Kind string

// The kinds.
const (
	Request Kind = "MPA ID Req Frame"
	Reply   Kind = "MPA ID Rep Frame"
)

const (
	fixedSize      = 20
	enhancedSize   = 4
	maxPrivateData = 512

	// MaxHandshake is the size of the longest request or reply.
	MaxHandshake = fixedSize + maxPrivateData
	// AnyDepth in place of a Read depth declines to negotiate it.
	AnyDepth = 0x3FFF
)

const (
	flagMarkers  = 0x80
	flagCRC      = 0x40
	flagReject   = 0x20
	flagEnhanced = 0x10

	// These share a word with the IRD.
	flagPeerToPeer = 0x8000
	flagSendRTR    = 0x4000
	// These share a word with the ORD.
	flagWriteRTR = 0x8000
	flagReadRTR  = 0x4000
)

// ErrMalformed is wrapped by the errors of Parse.
var ErrMalformed = errors.New("the peer does not speak iWARP")

// Handshake is a request or a reply.
type Handshake struct {
	Revision             uint8
	Markers, CRC, Reject bool
	// Enhanced says that the fields up to ORD are on the wire.
	Enhanced   bool
	PeerToPeer bool
	// The kinds of ready-to-receive message on offer, or the one chosen.
	SendRTR, WriteRTR, ReadRTR bool
	// IRD is how many Reads the sender can serve at once, and ORD how many it
	// may have outstanding.
	IRD, ORD    uint16
	PrivateData []byte
}

func flag[T uint8 | uint16](set bool, bit T) T {
	if set {
		return bit
	}
	return 0
}

// Append adds the encoded handshake to b.
func (h *Handshake) Append(b []byte, kind Kind) []byte {
	b = append(b, kind...)
	b = append(b, flag[uint8](h.Markers, flagMarkers)|flag[uint8](h.CRC, flagCRC)|
		flag[uint8](h.Reject, flagReject)|flag[uint8](h.Enhanced, flagEnhanced), h.Revision)
	b = binary.BigEndian.AppendUint16(b, uint16(len(h.PrivateData))+flag[uint16](h.Enhanced, enhancedSize))
	if h.Enhanced {
		b = binary.BigEndian.AppendUint16(b, h.IRD|flag[uint16](h.PeerToPeer, flagPeerToPeer)|flag[uint16](h.SendRTR, flagSendRTR))
		b = binary.BigEndian.AppendUint16(b, h.ORD|flag[uint16](h.WriteRTR, flagWriteRTR)|flag[uint16](h.ReadRTR, flagReadRTR))
	}
	return append(b, h.PrivateData...)
}

// Parse decodes the handshake at the start of b and returns its size, or zero
// if more bytes must come. It refuses a wrong key at the first wrong byte. The
// private data is part of b.
func Parse(b []byte, kind Kind) (Handshake, int, error) {
	n := min(len(b), len(kind))
	if string(b[:n]) != string(kind[:n]) {
		return Handshake{}, 0, fmt.Errorf("%w: it began with %q", ErrMalformed, b[:n])
	}
	if len(b) < fixedSize {
		return Handshake{}, 0, nil
	}
	flags, length := b[16], int(binary.BigEndian.Uint16(b[18:]))
	h := Handshake{
		Revision: b[17],
		Markers:  flags&flagMarkers != 0,
		CRC:      flags&flagCRC != 0,
		Reject:   flags&flagReject != 0 && kind == Reply,
		// The bit is reserved in revision 1.
		Enhanced: flags&flagEnhanced != 0 && b[17] == 2,
	}
	switch {
	case h.Revision != 1 && h.Revision != 2:
		return Handshake{}, 0, fmt.Errorf("%w: MPA revision %d", ErrMalformed, h.Revision)
	case length > maxPrivateData, h.Enhanced && length < enhancedSize:
		return Handshake{}, 0, fmt.Errorf("%w: %d bytes of private data", ErrMalformed, length)
	case len(b) < fixedSize+length:
		return Handshake{}, 0, nil
	}
	h.PrivateData = b[fixedSize : fixedSize+length]
	if h.Enhanced {
		ird, ord := binary.BigEndian.Uint16(b[20:]), binary.BigEndian.Uint16(b[22:])
		h.IRD, h.ORD, h.PrivateData = ird&AnyDepth, ord&AnyDepth, h.PrivateData[enhancedSize:]
		h.PeerToPeer = ird&flagPeerToPeer != 0
		if h.PeerToPeer {
			h.SendRTR, h.WriteRTR, h.ReadRTR = ird&flagSendRTR != 0, ord&flagWriteRTR != 0, ord&flagReadRTR != 0
		}
	}
	return h, fixedSize + length, nil
}

// Answer returns the reply to request h from a responder with the given Read
// depths, and the ORD that the responder must keep to (RFC 6581, section 9).
func (h *Handshake) Answer(ird, ord uint16, crc bool) (Handshake, uint16) {
	reply := Handshake{Revision: h.Revision, CRC: crc || h.CRC, Enhanced: h.Enhanced, PeerToPeer: h.PeerToPeer}
	if !h.Enhanced {
		return reply, ord
	}
	switch {
	case !h.PeerToPeer:
	case h.ReadRTR && !h.WriteRTR:
		reply.ReadRTR, ird = true, max(ird, 1)
	case h.SendRTR && !h.WriteRTR:
		reply.SendRTR = true
	default:
		reply.WriteRTR = true
	}
	reply.IRD, reply.ORD = ird, min(ord, h.IRD)
	ord = reply.ORD
	if h.ORD == AnyDepth {
		reply.IRD = AnyDepth
	}
	if h.IRD == AnyDepth {
		reply.ORD = AnyDepth
	}
	return reply, ord
}
