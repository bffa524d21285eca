package valkey

import (
	"fmt"
	"io"

	"github.com/rdmareactor/rdmareactor/conn"
)

// inbox is the memory that the server writes to. Its halves are offered in turn, so that
// the server can fill one while the program reads the other. They never change in length,
// because the server sizes a buffer of its own by that.
type inbox struct {
	bytes []byte
	// whole is that memory as the server addresses it.
	whole conn.Descriptor
	half  uint64
	// These are positions in the stream, and read ≤ arrived ≤ offered.
	read, arrived, offered uint64
}

// Read implements [net.Conn]. It returns io.EOF after all that the server wrote before it
// disconnected.
func (c *Conn) Read(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	in := &c.in
	for {
		err := c.interruption(&c.reading)
		switch {
		case err != nil || len(p) == 0:
			return 0, c.opError("read", err)
		case in.read < in.arrived:
			start := in.read % (2 * in.half)
			n := copy(p, in.bytes[start:min(2*in.half, start+in.arrived-in.read)])
			in.read += uint64(n)
			c.offerIfDue()
			return n, nil
		case c.failure == errServerClosed: //nolint:errorlint // It is never wrapped here.
			return 0, io.EOF
		case c.failure != nil:
			return 0, c.opError("read", c.failure)
		}
		c.reading.changed.Wait()
	}
}

// offerIfDue offers a half that has been read, once the server has filled the other.
func (c *Conn) offerIfDue() {
	in := &c.in
	if in.arrived < in.offered || in.offered-in.read > in.half || c.failure != nil || c.closed {
		return
	}
	c.sendCommand(newOffer(conn.Descriptor{Addr: in.whole.Addr + in.offered%(2*in.half), Length: in.half, Key: in.whole.Key}))
	in.offered += in.half
	c.probeIfDue()
}

func (c *Conn) noteArrival(count uint32) error {
	in := &c.in
	room := in.offered - in.arrived
	if uint64(count) > room {
		return fmt.Errorf("the server claimed to have written %d bytes where %d were left", count, room)
	}
	if count > 0 {
		in.arrived += uint64(count)
		c.offerIfDue()
		c.wake(&c.reading)
	}
	return nil
}
