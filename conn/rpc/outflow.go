package rpc

import (
	"cmp"
	"errors"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// heldMemory is some slices whose regions cannot finish being released.
type heldMemory struct {
	slices   []conn.Slice
	releases []func()
	size     int
}

func holdMemory(slices []conn.Slice, need conn.Access) (heldMemory, error) {
	var h heldMemory
	for _, s := range slices {
		err := h.hold(s, need)
		if err != nil {
			h.release()
			return heldMemory{}, err
		}
	}
	return h, nil
}

func (h *heldMemory) hold(s conn.Slice, need conn.Access) error {
	release, err := s.Hold(need)
	if err == nil {
		h.slices, h.releases, h.size = append(h.slices, s), append(h.releases, release), h.size+s.Len()
	}
	return err
}

func (h *heldMemory) release() {
	for _, release := range h.releases {
		release()
	}
}

// span returns the slices that cover a range.
func (h *heldMemory) span(offset, size int) (parts []conn.Slice) {
	for _, s := range h.slices {
		n := min(size, s.Len()-offset)
		if n > 0 {
			parts, size = append(parts, s.Sub(offset, n)), size-n
		}
		offset = max(0, offset-s.Len())
	}
	return parts
}

var errDropped = errors.New("the call ended before its memory was sent")

// outflow sends registered memory without copying it, in the turns of its call. It is the
// tail of a reply, or bulk data. The transport's lock guards it.
type outflow struct {
	transport *transport
	call      *mux.Call
	memory    heldMemory
	// Bulk data goes to the peer's memory at offset, by Write if that has a key.
	remote wire.Memory
	offset int
	// done is called on the loop, without the lock, when the memory is free.
	done func(error)

	pending int
	ended   bool
	err     error
}

// bulk returns the message that sends the memory as bulk data.
func (o *outflow) bulk() *mux.Message {
	return &mux.Message{Kind: wire.KindBulk, Tail: o, TailSize: o.memory.size, OneSided: o.remote.Keyed}
}

// Send implements mux.Tail.
func (o *outflow) Send(header []byte, offset, size int) {
	if o.err != nil {
		return
	}
	op := conn.Op{Kind: conn.OpSend, Header: header, Local: o.memory.span(offset, size), Done: o.sent}
	if header == nil {
		header = wire.AppendNumber(wire.Header{Kind: wire.KindBulk, ID: o.call.ID}.Append(nil), int64(o.offset+offset))
		if o.remote.Keyed {
			op.Kind, op.Remote, op.Offset = conn.OpWrite, o.remote.Descriptor, uint64(o.offset+offset)
		} else {
			op.Header = header
		}
	}
	err := o.transport.post(op)
	if errors.Is(err, conn.ErrInvalid) {
		// A region that has been closed since takes no new operation, but its bytes are held.
		for _, part := range op.Local {
			header = append(header, part.Bytes()...)
		}
		err = o.transport.post(conn.Op{Kind: conn.OpSend, Header: header, Done: o.sent})
	}
	o.pending++
	if err != nil {
		o.err = err
		o.transport.host.later(func() { o.sent(err) })
	}
}

// sent gives up the rest after a failure, such as that of memory which cannot be registered.
func (o *outflow) sent(err error) {
	o.transport.mu.Lock()
	defer o.transport.mu.Unlock()
	o.err = cmp.Or(o.err, err)
	if o.err != nil && !o.ended {
		o.transport.mux.WithdrawTail(o.call, o)
	}
	o.pending--
	o.finishIfFree()
}

// End implements mux.Tail.
func (o *outflow) End(complete bool) {
	o.ended = true
	if !complete {
		o.err = cmp.Or(o.err, errDropped)
	}
	o.finishIfFree()
}

func (o *outflow) finishIfFree() {
	if o.ended && o.pending == 0 {
		o.transport.host.later(func() {
			o.memory.release()
			o.done(o.err)
		})
	}
}
