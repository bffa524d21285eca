package valkey

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn"
)

// Each end offers the other a buffer. Data is written to it from its start, and the
// immediate data of a Write says how many more bytes it holds. When it is full, the writer
// waits for the next offer. All else is commands of one size, which travel as Sends.
const commandSize = 32

// opcode is the first two bytes of a command. Numbers are big-endian.
type opcode uint16

const (
	getServerFeature opcode = iota
	setClientFeature
	keepalive
	registerXferMemory
)

// Where the fields of registerXferMemory lie.
const (
	addrOffset   = 16
	lengthOffset = 24
	keyOffset    = 28
)

// command is one on the wire. With only its opcode, it selects no features.
type command [commandSize]byte

func newCommand(op opcode) (c command) {
	binary.BigEndian.PutUint16(c[:], uint16(op))
	return c
}

func newOffer(buffer conn.Descriptor) command {
	c := newCommand(registerXferMemory)
	binary.BigEndian.PutUint64(c[addrOffset:], buffer.Addr)
	binary.BigEndian.PutUint32(c[lengthOffset:], uint32(buffer.Length))
	binary.BigEndian.PutUint32(c[keyOffset:], buffer.Key)
	return c
}

func (c *command) opcode() opcode { return opcode(binary.BigEndian.Uint16(c[:])) }

func (c *command) offer() (conn.Descriptor, error) {
	d := conn.Descriptor{
		Addr:   binary.BigEndian.Uint64(c[addrOffset:]),
		Length: uint64(binary.BigEndian.Uint32(c[lengthOffset:])),
		Key:    binary.BigEndian.Uint32(c[keyOffset:]),
	}
	if d.Length == 0 || d.Addr+d.Length < d.Addr {
		return d, fmt.Errorf("the server offered an impossible buffer of %d bytes at %#x", d.Length, d.Addr)
	}
	return d, nil
}

// Violations by the server.
var (
	errEarlyOffer   = errors.New("the server offered a buffer before the last one was full")
	errUnaskedReply = errors.New("the server told of its features without being asked")
)

// received is OnMessage.
func (c *Conn) received(_ *conn.Conn, m conn.Message) {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.take(m)
	if err != nil {
		c.breakWith(fmt.Errorf("%w: %w", conn.ErrProtocol, err))
	}
}

func (c *Conn) take(m conn.Message) error {
	count, isData := m.Immediate()
	switch {
	case isData && len(m.Bytes()) == 0:
		return c.noteArrival(count)
	case isData || len(m.Bytes()) != commandSize:
		return fmt.Errorf("the server sent a message of %d bytes that is no command", len(m.Bytes()))
	}
	cmd := command(m.Bytes())
	switch cmd.opcode() {
	case keepalive:
		return nil
	case getServerFeature:
		return c.noteProbeReply()
	case registerXferMemory:
		return c.noteOffer(&cmd)
	default:
		return fmt.Errorf("the server sent the unknown command %d", cmd.opcode())
	}
}
