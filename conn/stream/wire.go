package stream

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/endpoint"
)

// The wire format, which docs/protocol.md describes. Both sides' private data is the tag,
// a version and the first room. Then each message is the next bytes of the stream, except
// that an empty one announces a control message. So data needs no header, and no copy for one.
const (
	tag     = "stream"
	version = 2
	// maxMessage bounds what one message adds to a read buffer.
	maxMessage = 128 << 10
	// A control message is a kind and a 64-bit value.
	controlSize = 9
)

// controlKind is the first byte of a control message.
type controlKind byte

const (
	// controlEnd ends the sender's direction, as its program wished.
	controlEnd controlKind = iota + 1
	// controlGrant gives room for that many more bytes.
	controlGrant
	// controlAck says how many bytes have arrived in all.
	controlAck
	// controlBlocked says that a Write has that many bytes left, and no room.
	controlBlocked
	// controlRelease gives back that much room.
	controlRelease
	// controlStop asks a dialler to end its direction.
	controlStop
	// controlStopped ends the sender's direction because of controlStop.
	controlStopped
)

var errNotStream = errors.New("the peer is not a stream; use package stream at both ends")

// Violations by the peer.
var (
	errAfterEnd  = errors.New("the peer wrote after the end of its stream")
	errOverrun   = errors.New("the peer used room that it did not have")
	errControl   = errors.New("the peer sent an impossible control message")
	errNoBacklog = errors.New("the peer asks for answers and takes none")
)

func greeting(room int) []byte {
	return binary.BigEndian.AppendUint32(append([]byte(tag), version), uint32(room))
}

// versionOf returns the version in a peer's private data, or 0 if it is no greeting.
func versionOf(data []byte) byte {
	rest, ok := bytes.CutPrefix(data, []byte(tag))
	if !ok || len(rest) == 0 {
		return 0
	}
	return rest[0]
}

// parseGreeting returns the room that a peer gives at first.
func parseGreeting(data []byte) (room int, err error) {
	theirs := versionOf(data)
	if theirs != 0 && theirs != version {
		return 0, fmt.Errorf("one end has version %d of the stream protocol and the other version %d; upgrade the older", theirs, version)
	}
	if theirs == 0 || len(data) < len(greeting(0)) {
		return 0, errNotStream
	}
	given := binary.BigEndian.Uint32(data[len(tag)+1:])
	if given < minBuffer || given > maxBuffer {
		return 0, fmt.Errorf("the peer's greeting gives an impossible room of %d bytes", given)
	}
	return int(given), nil
}

// control sends a control message, unless the connection can take no more.
func (c *Conn) control(kind controlKind, value uint64) {
	c.out.mu.Lock()
	defer c.out.mu.Unlock()
	// A failure reaches the program through OnClose.
	_ = c.controlLocked(kind, value)
}

// controlLocked is control with c.out.mu held, which keeps the two messages together.
func (c *Conn) controlLocked(kind controlKind, value uint64) error {
	w := &c.out
	if w.connClosed {
		return nil
	}
	w.scratch[0] = byte(kind)
	binary.BigEndian.PutUint64(w.scratch[1:], value)
	err := c.conn.Send(nil)
	if err == nil {
		err = c.conn.Send(w.scratch[:])
	}
	if errors.Is(err, conn.ErrBacklogFull) {
		w.failLocked(violation(errNoBacklog))
		c.conn.Abort()
	}
	return translate(err)
}

// received is OnMessage.
func (c *Conn) received(message []byte) {
	var err error
	switch {
	case c.controlFollows:
		c.controlFollows = false
		err = c.receiveControl(message)
	case len(message) == 0:
		c.controlFollows = true
	default:
		err = c.receiveData(message, len(message) <= smallMessage)
	}
	c.checkPeer(err)
}

// receiver is the value of a stream's connection. It keeps its method out of the public set.
type receiver struct{ *Conn }

// ReceivePart implements endpoint.PartReceiver. A control message is never split.
func (r receiver) ReceivePart(part endpoint.Part) {
	if r.controlFollows {
		r.checkPeer(errControl)
	} else {
		r.checkPeer(r.receiveData(part, false))
	}
}

// checkPeer breaks the stream after a violation.
func (c *Conn) checkPeer(err error) {
	if err != nil {
		c.fail(violation(err))
		c.conn.Abort()
	}
}

func (c *Conn) receiveControl(message []byte) error {
	if len(message) != controlSize {
		return errControl
	}
	value := binary.BigEndian.Uint64(message[1:])
	switch controlKind(message[0]) {
	case controlEnd:
		return c.receiveEnd(nil)
	case controlStopped:
		return c.receiveStopped()
	case controlGrant:
		return c.receiveGrant(value)
	case controlAck:
		return c.receiveAck(value)
	case controlBlocked:
		c.receiveBlocked(value)
		return nil
	case controlRelease:
		return c.receiveRelease(value)
	case controlStop:
		return c.receiveStop()
	}
	return errControl
}
