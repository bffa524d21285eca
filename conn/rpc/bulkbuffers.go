package rpc

import (
	"errors"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// bulkBuffers is a call's Buffer and Source. Each gets a memory window if it can, and otherwise
// its bytes travel as messages. Revoking a window under an operation would end the
// connection, so the call stays on its connection, even if abandoned, until the server answers.
// Client.mu guards it.
type bulkBuffers struct {
	call *call
	// memory holds the regions of into and from, which buffer and source describe.
	memory         heldMemory
	into, from     conn.Slice
	buffer, source wire.Memory
	windows        []*conn.Window
	// busy counts the windows that are being bound or revoked, and the sends from the source.
	busy int
	// over means that the server has finished with the memory, and answered that the
	// caller is to get its answer when the memory is free.
	over, answered bool
	free           chan struct{}
	released       bool
	// stallTimer limits how long the server may keep the memory of an abandoned call.
	stallTimer *time.Timer
}

func newBulkBuffers(k *call, buffer, source conn.Slice) (*bulkBuffers, error) {
	n := &bulkBuffers{call: k, into: buffer, from: source, free: make(chan struct{})}
	var err error
	if buffer.Len() != 0 {
		err = n.memory.hold(buffer, conn.LocalWrite)
	}
	if source.Len() != 0 && err == nil {
		err = n.memory.hold(source, 0)
	}
	if err != nil {
		n.memory.release()
		return nil, err
	}
	n.buffer.Length, n.source.Length = uint64(buffer.Len()), uint64(source.Len())
	return n, nil
}

// lendLocked sends the call once its windows are bound.
func (n *bulkBuffers) lendLocked() {
	cc := n.call.cc
	if cc.keyed && cc.windows {
		n.bindLocked(n.into, conn.RemoteWrite, &n.buffer)
		n.bindLocked(n.from, conn.RemoteRead, &n.source)
	}
	if n.busy == 0 {
		n.call.sendLocked()
	}
}

// bindLocked leaves memory that cannot be lent, for whatever reason, to go by messages.
func (n *bulkBuffers) bindLocked(s conn.Slice, access conn.Access, described *wire.Memory) {
	if s.Len() == 0 {
		return
	}
	k := n.call
	err := k.cc.conn.LendFunc(s, access, func(w *conn.Window, err error) {
		k.client.mu.Lock()
		defer k.client.mu.Unlock()
		n.busy--
		if err == nil {
			*described, n.windows = wire.Memory{Descriptor: w.Descriptor(), Keyed: true}, append(n.windows, w)
		}
		if n.over {
			n.endLocked()
		} else if n.busy == 0 {
			// A retired connection will do: the server serves until we close.
			wire.SetMemory(k.head, k.flags, n.buffer, n.source)
			k.refreshTimeout()
			k.sendLocked()
		}
	})
	if err == nil {
		n.busy++
	}
}

// receivedLocked takes a Written, a Pull or a Bulk, each of which starts with an offset.
func (n *bulkBuffers) receivedLocked(a *mux.Arrival) error {
	number, rest, err := wire.CutNumber(a.Body)
	switch {
	case err != nil, n.call.finished, n.over:
		return err
	case a.Kind == wire.KindPull:
		return n.sendSourceLocked(number, rest)
	case number+int64(len(rest)) > int64(n.into.Len()):
		return fmt.Errorf("the server claims to have written %d bytes, more than its call's buffer", number+int64(len(rest)))
	case a.Kind == wire.KindWritten:
		n.call.reply.Written = int(number)
	case len(rest) > 0:
		copy(n.into.Bytes()[number:], rest)
	}
	return nil
}

func (n *bulkBuffers) sendSourceLocked(offset int64, rest []byte) error {
	k := n.call
	size, _, err := wire.CutNumber(rest)
	if err != nil || size == 0 || offset+size > int64(n.from.Len()) || k.flow.Sending() {
		return errors.New("a Pull is outside its call's source, or came during another")
	}
	part := heldMemory{slices: []conn.Slice{n.from.Sub(int(offset), int(size))}, size: int(size)}
	o := &outflow{transport: &k.cc.transport, call: &k.flow, memory: part, offset: int(offset)}
	o.done = func(err error) {
		k.client.mu.Lock()
		defer k.client.mu.Unlock()
		if err != nil {
			k.abandonLocked(fmt.Errorf("the Source could not be sent: %w", err))
		}
		n.busy--
		n.settleLocked()
	}
	n.busy++
	k.cc.mux.Send(&k.flow, o.bulk())
	return nil
}

func (n *bulkBuffers) answeredLocked(got answer, refused bool) {
	k := n.call
	if k.finished {
		got.buffer.Free()
	} else {
		got.own()
		n.answered, k.mayHaveRun, k.answer = true, k.mayHaveRun && !refused, got
	}
	n.endLocked()
}

// endLocked takes the memory back from a server that has finished with it, or never had it.
func (n *bulkBuffers) endLocked() {
	k, c := n.call, n.call.client
	n.over = true
	if k.cc != nil {
		k.cc.mux.Drop(&k.flow)
		k.cc.mux.StopReceiving(&k.flow)
	}
	for _, w := range n.windows {
		n.busy++
		// RevokeFunc may call back at once, and so is not for under the lock.
		c.host.later(func() {
			w.RevokeFunc(func() {
				c.mu.Lock()
				defer c.mu.Unlock()
				n.busy--
				n.settleLocked()
			})
		})
	}
	n.windows = nil
	n.settleLocked()
}

func (n *bulkBuffers) settleLocked() {
	if n.over && n.busy == 0 {
		n.releaseLocked()
	}
}

// releaseLocked also serves when the connection has ended, and with it every use of the memory.
func (n *bulkBuffers) releaseLocked() {
	k := n.call
	if n.released {
		return
	}
	n.over, n.released, n.windows = true, true, nil
	n.memory.release()
	close(n.free)
	if n.stallTimer != nil {
		n.stallTimer.Stop()
	}
	k.detachLocked()
	if n.answered {
		k.finished = true
		k.reportLocked()
	}
}

// abandonLocked returns the error of a call that ends without an answer. A server that
// keeps its windows for StallTimeout loses the connection.
func (n *bulkBuffers) abandonLocked(cause error) error {
	k, c := n.call, n.call.client
	if n.over || !k.mayHaveRun || len(n.windows) == 0 {
		n.endLocked()
	} else {
		cc, limit := k.cc, stallTimeout(&c.cfg.Conn)
		n.stallTimer = time.AfterFunc(limit, func() {
			c.host.Loop().Post(func() {
				select {
				case <-n.free:
				default:
					cc.abort(fmt.Errorf("%w: the server kept a cancelled call's memory for %v", conn.ErrStalled, limit))
				}
			})
		})
	}
	if n.released {
		return cause
	}
	return &conn.InFlightError{Err: cause, Done: n.free}
}
