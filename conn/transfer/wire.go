package transfer

import (
	"encoding/binary"
	"math"

	"github.com/rdmareactor/rdmareactor/conn"
)

// The wire format is described in docs/protocol.md.

// tag starts the private data of both ends. Its last byte is the version.
const tag = "Xf\x02"

// token is the random name of a server or of a client.
type token [16]byte

const (
	headerSize  = 26
	extentSize  = 12
	versionSize = 8
	// greetingSize makes a Hello and a Welcome larger than an Ethernet packet, so that
	// a link which drops full packets never comes up.
	greetingSize = 2 << 10

	maxName       = 1 << 10
	maxCredential = 1 << 10
	maxNotice     = 4 << 10
	maxText       = 512
	// A slice has up to maxExtents ranges and maxSlice bytes, or as a message maxCopied.
	maxExtents = 256
	maxSlice   = 4 << 20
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
	kindLend      kind = 17
	kindKeys      kind = 18
	kindReturn    kind = 19
	kindReplaced  kind = 20
	kindLoad      kind = 21
	kindListed    kind = 22
	kindList      kind = 23
	kindBye       kind = 25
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
	statusReplaced
)

// The code of a Grant has the rights, and says whether to ask for keys.
const (
	mayRead  = 1
	mayWrite = 2
	mayLend  = 4
)

// loadFirst, as the code of Keys, asks for a Load before each slice.
const loadFirst = 1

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
	n := len(m.body)
	switch m.kind {
	case kindHello:
		return n == greetingSize && m.size <= maxCredential
	case kindWelcome:
		return n == greetingSize
	case kindOpen:
		return n > 0 && n <= maxName
	case kindList:
		return n <= maxName
	case kindGrant:
		return m.ref != 0 && n == versionSize
	case kindRefuse:
		return m.code != statusOK && n <= maxText
	case kindWithdrawn:
		return m.code != statusOK && n == 0
	case kindAck, kindKeys, kindListed:
		return n <= maxCopied
	case kindNotice:
		return n <= maxNotice
	case kindGet, kindPut, kindLoad:
		return m.size <= maxExtents && n >= m.size*extentSize && m.extentsFit()
	case kindClose, kindSync, kindFence, kindFenced, kindNoticed, kindLeave, kindLend, kindReturn, kindReplaced, kindBye:
		return n == 0
	}
	return false
}

func (m message) extentsFit() bool {
	var total uint64
	for i := range m.size {
		_, length := m.extent(i)
		total += length
	}
	data := uint64(len(m.data()))
	switch m.kind {
	case kindLoad:
		return total <= maxSlice && data == 0
	case kindGet:
		return total <= maxCopied && data == 0
	default:
		return total <= maxCopied && data == total
	}
}

func hello(number uint64, client token, credential []byte) message {
	body := make([]byte, greetingSize)
	copy(body[copy(body, client[:]):], credential)
	return message{kind: kindHello, id: number, size: len(credential), body: body}
}

func (m message) credential() []byte { return m.body[len(token{}):][:m.size] }

func welcome(session uint64) message {
	return message{kind: kindWelcome, ref: session, body: make([]byte, greetingSize)}
}

// extent returns one of the ranges of a Get, Put or Load, and data the bytes that follow them.
func (m message) extent(i int) (offset, length uint64) {
	b := m.body[i*extentSize:]
	return binary.BigEndian.Uint64(b), uint64(binary.BigEndian.Uint32(b[8:]))
}

func (m message) data() []byte { return m.body[m.size*extentSize:] }

func appendExtent(b []byte, r Range) []byte {
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(b, uint64(r.Remote)), uint32(r.Length))
}

func keysFor(size int) int { return size/keySpan + min(1, size%keySpan) }

// keys returns the descriptors of a region of the given size, or none.
func (m message) keys(size int) ([]conn.Descriptor, error) {
	if len(m.body) != 0 && len(m.body) != keysFor(size)*conn.DescriptorSize {
		return nil, violation("%d bytes of keys for a region of %d", len(m.body), size)
	}
	keys := make([]conn.Descriptor, len(m.body)/conn.DescriptorSize)
	for i := range keys {
		err := keys[i].UnmarshalBinary(m.body[i*conn.DescriptorSize:][:conn.DescriptorSize])
		if err != nil || keys[i].Length != uint64(min(keySpan, size-i*keySpan)) {
			return nil, violation("a key that does not cover its part of the region")
		}
	}
	return keys, nil
}

// entryHeaderSize is what an entry of Listed has before its name.
const entryHeaderSize = versionSize + 8 + 2

func appendEntry(b []byte, e Entry) []byte {
	b = binary.BigEndian.AppendUint64(b, e.Version)
	b = binary.BigEndian.AppendUint64(b, uint64(e.Size))
	b = binary.BigEndian.AppendUint16(b, uint16(len(e.Name)))
	return append(b, e.Name...)
}

// appendEntries decodes the body of a Listed.
func (m message) appendEntries(to []Entry) ([]Entry, error) {
	for b := m.body; len(b) > 0; {
		if len(b) < entryHeaderSize {
			return nil, violation("a torn entry in a listing")
		}
		size, end := binary.BigEndian.Uint64(b[8:]), entryHeaderSize+int(binary.BigEndian.Uint16(b[16:]))
		if size > math.MaxInt || end > len(b) {
			return nil, violation("a malformed entry in a listing")
		}
		to = append(to, Entry{Name: string(b[entryHeaderSize:end]), Size: int(size), Version: binary.BigEndian.Uint64(b)})
		b = b[end:]
	}
	return to, nil
}
