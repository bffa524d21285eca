package transfer

import (
	"encoding/binary"
	"math"

	"github.com/rdmareactor/rdmareactor/conn"
)

// The wire format is described in docs/transfer.md.

// tag starts the private data of both ends. Its last byte is the version.
const tag = "Xf\x02"

// token is the random name of a server or of a client.
type token [16]byte

const (
	headerSize = 26
	extentSize = 12

	maxName       = 1 << 10
	maxCredential = 1 << 10
	maxNotice     = 4 << 10
	maxText       = 512
	// A slice has up to maxExtents ranges, and as a message up to maxCopied bytes.
	maxExtents = 256
	maxCopied  = 252 << 10
	maxMessage = 256 << 10
	// keySpan is how much of a region one key covers. It is within every device's
	// limit for a window.
	keySpan = 1 << 30
	maxKeys = 1024
)

type kind uint8

// A client sends the odd kinds, and a server the even ones.
const (
	kindHello     kind = 1
	kindWelcome   kind = 2
	kindOpen      kind = 3
	kindGrant     kind = 4
	kindClose     kind = 5
	kindRefuse    kind = 6
	kindSync      kind = 7
	kindAck       kind = 8
	kindGet       kind = 9
	kindWithdrawn kind = 10
	kindPut       kind = 11
	kindFenced    kind = 12
	kindFence     kind = 13
	kindNoticed   kind = 14
	kindNotice    kind = 15
	kindLeave     kind = 16
)

// The scopes of a Leave.
const (
	leaveConnection uint8 = iota
	leaveServer
)

const (
	statusOK uint8 = iota
	statusOther
	statusNotFound
	statusDenied
	statusWithdrawn
	statusFault
	statusForgotten
	statusNoNotices
	statusPanic
)

// The rights in a Grant.
const (
	mayRead  = 1
	mayWrite = 2
)

func encodeAccess(access conn.Access) (code uint8) {
	if access&conn.RemoteRead != 0 {
		code |= mayRead
	}
	if access&conn.RemoteWrite != 0 {
		code |= mayWrite
	}
	return code
}

// message has the fields of every kind; each kind gives them its own meaning.
type message struct {
	kind    kind
	code    uint8
	id, ref uint64
	size    int
	body    []byte
}

func (m message) append(b []byte) []byte {
	b = append(b, byte(m.kind), m.code)
	b = binary.BigEndian.AppendUint64(b, m.id)
	b = binary.BigEndian.AppendUint64(b, m.ref)
	b = binary.BigEndian.AppendUint64(b, uint64(m.size))
	return append(b, m.body...)
}

func (m message) encode() []byte { return m.append(make([]byte, 0, headerSize+len(m.body))) }

// parse checks all that can be checked without knowing what came before.
func parse(b []byte) (message, error) {
	if len(b) < headerSize {
		return message{}, violation("a message of %d bytes", len(b))
	}
	size := binary.BigEndian.Uint64(b[18:])
	m := message{kind(b[0]), b[1], binary.BigEndian.Uint64(b[2:]), binary.BigEndian.Uint64(b[10:]), int(size), b[headerSize:]}
	if size > math.MaxInt || !m.wellFormed() {
		return message{}, violation("a malformed message of kind %d and %d bytes", m.kind, len(b))
	}
	return m, nil
}

func (m message) wellFormed() bool {
	switch n := len(m.body); m.kind {
	case kindHello:
		return n >= len(token{}) && n <= len(token{})+maxCredential
	case kindOpen:
		return n > 0 && n <= maxName
	case kindGrant:
		return m.ref != 0 && (n == 0 || n == keysFor(m.size)*conn.DescriptorSize)
	case kindRefuse:
		return m.code != statusOK && n <= maxText
	case kindAck:
		return n <= maxCopied
	case kindNotice:
		return n <= maxNotice
	case kindGet, kindPut:
		if m.size > maxExtents || n < m.size*extentSize {
			return false
		}
		var total uint64
		for i := range m.size {
			_, length := m.extent(i)
			total += length
		}
		data := uint64(len(m.data()))
		return total <= maxCopied && (m.kind == kindGet && data == 0 || m.kind == kindPut && data == total)
	case kindWelcome, kindClose, kindSync, kindWithdrawn, kindFence, kindFenced, kindNoticed, kindLeave:
		return n == 0
	}
	return false
}

// extent returns one of the ranges of a Get or Put, and data the bytes that follow them.
func (m message) extent(i int) (offset, length uint64) {
	b := m.body[i*extentSize:]
	return binary.BigEndian.Uint64(b), uint64(binary.BigEndian.Uint32(b[8:]))
}

func (m message) data() []byte { return m.body[m.size*extentSize:] }

func appendExtent(b []byte, r Range) []byte {
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(b, uint64(r.Remote)), uint32(r.Length))
}

func keysFor(size int) int { return size/keySpan + min(1, size%keySpan) }

// keys returns the descriptors of a Grant, each of which must cover its part.
func (m message) keys() ([]conn.Descriptor, error) {
	keys := make([]conn.Descriptor, len(m.body)/conn.DescriptorSize)
	for i := range keys {
		err := keys[i].UnmarshalBinary(m.body[i*conn.DescriptorSize:][:conn.DescriptorSize])
		if err != nil || keys[i].Length != uint64(min(keySpan, m.size-i*keySpan)) {
			return nil, violation("a key that does not cover its part of the region")
		}
	}
	return keys, nil
}
