package valkey

import "github.com/rdmareactor/rdmareactor/conn"

// eagerSize is the number of waiting bytes that are posted although others are in flight.
// Fewer wait for those to complete, so small Writes share a request and a receive.
const eagerSize = 64 << 10

// outbox is a ring of what Write has taken.
type outbox struct {
	bytes []byte
	size  uint64
	// These are positions in the stream, and done ≤ posted ≤ taken ≤ limit.
	done, posted, taken, limit uint64
	// target is the server's buffer, which ends at limit.
	target conn.Descriptor
}

// Write implements [net.Conn]. It takes only what the server has room for. As with TCP,
// success means that the bytes are queued. Concurrent Writes do not interleave.
func (c *Conn) Write(p []byte) (written int, err error) {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	for {
		n, err := c.writePiece(p[written:])
		written += n
		if err != nil || written == len(p) {
			return written, c.opError("write", err)
		}
	}
}

func (c *Conn) writePiece(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	out := &c.out
	for {
		err := c.interruption(&c.writing)
		if err == nil {
			err = c.failure
		}
		if err != nil || len(p) == 0 {
			return 0, err
		}
		room := min(out.limit, out.done+out.size) - out.taken
		if room > 0 {
			start := out.taken % out.size
			n := copy(out.bytes[start:min(out.size, start+room, start+eagerSize)], p)
			out.taken += uint64(n)
			c.flush()
			return n, nil
		}
		c.writing.changed.Wait()
	}
}

// flush posts the bytes that wait, unless more are worth waiting for.
func (c *Conn) flush() {
	out := &c.out
	waiting := out.taken - out.posted
	if waiting > 0 && c.credits.available() && (out.done == out.posted || waiting >= eagerSize || out.taken == out.limit) {
		c.postWaiting()
		c.probeIfDue()
	}
}

// postWaiting takes one of the server's receives, however many bytes wait.
func (c *Conn) postWaiting() {
	out := &c.out
	start, count := out.posted%out.size, out.taken-out.posted
	first := min(count, out.size-start)
	local := []conn.Slice{c.region.Slice(int(start), int(first))}
	if first < count {
		local = append(local, c.region.Slice(0, int(count-first)))
	}
	c.post(conn.Op{
		Kind: conn.OpWrite, Local: local, Remote: out.target, Offset: out.target.Length - (out.limit - out.posted),
		HasImmediate: true, Immediate: uint32(count), Done: func(err error) { c.wrote(count, err) },
	})
	out.posted = out.taken
}

// wrote is told that the server's device has the oldest bytes in flight.
func (c *Conn) wrote(count uint64, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		c.lostWrite(err)
		return
	}
	c.out.done += count
	c.flush()
	c.wake(&c.writing)
}

func (c *Conn) noteOffer(cmd *command) error {
	target, err := cmd.offer()
	if err != nil {
		return err
	}
	out := &c.out
	if out.posted < out.limit {
		return errEarlyOffer
	}
	out.target = target
	out.limit += target.Length
	c.wake(&c.writing)
	return nil
}
