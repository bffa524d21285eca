package conn

import (
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

// maxSlices bounds an operation's list.
const maxSlices = 1024

func unsupported(l *link, what string) error {
	return fmt.Errorf("%s has no %s: %w", l.device.Name, what, errors.ErrUnsupported)
}

// check may be called anywhere, on an open link.
func (l *link) check(o *Op) error {
	atomic := o.Kind == OpFetchAdd || o.Kind == OpCompareSwap
	var need Access
	if atomic || o.Kind == OpRead {
		need = LocalWrite
	}
	for _, s := range o.Local {
		if err := s.check(need); err != nil {
			return err
		}
	}
	size, caps, isRaw := totalLength(o.Local), l.device.Capabilities, l.conn.cfg.Raw != nil
	remote := atomic || o.Kind == OpRead || o.Kind == OpWrite
	switch {
	case o.Kind < OpSend || o.Kind > OpFlush:
		return invalid("unknown Kind %d", o.Kind)
	case len(o.Local) > maxSlices:
		return invalid("%d slices; the limit is %d", len(o.Local), maxSlices)
	case o.Kind != OpSend && (len(o.Header) > 0 || o.Invalidate):
		return invalid("Header and Invalidate are for OpSend")
	case atomic && !caps.Atomics:
		return unsupported(l, "atomics")
	case o.HasImmediate && !caps.Immediate:
		return unsupported(l, "immediate data")
	case o.Invalidate && !caps.SendInvalidate:
		return unsupported(l, "Send with Invalidate")
	case o.HasImmediate && (!isRaw || o.Invalidate || (o.Kind != OpSend && o.Kind != OpWrite)):
		return invalid("immediate data is for OpSend and OpWrite on a raw connection, without Invalidate")
	case atomic && (len(o.Local) != 1 || size != 8 || (o.Remote.Addr+o.Offset)%8 != 0):
		return invalid("an atomic needs one local slice of 8 bytes and a remote address that is a multiple of 8")
	case need != 0 && l.readDepth == 0:
		return invalid("this connection negotiated no Reads; set ReadDepth at both ends")
	case remote && (o.Offset > o.Remote.Length || uint64(size) > o.Remote.Length-o.Offset):
		return invalid("%d bytes at offset %d are outside a descriptor of %d", size, o.Offset, o.Remote.Length)
	case remote && size > l.device.Limits.MessageSize:
		return fmt.Errorf("%w: %d bytes, and %s moves %d at a time", ErrMessageSize, size, l.device.Name, l.device.Limits.MessageSize)
	case isRaw && o.Kind == OpSend && len(o.Header) > 0 && size > 0:
		return invalid("a raw message is either Header or Local")
	case isRaw && o.Kind == OpSend && len(o.Local) > l.gatherLimit():
		return invalid("%d slices; a raw message on %s gathers %d", len(o.Local), l.device.Name, l.gatherLimit())
	case !isRaw && o.Kind == OpSend && size > 0 && l.gatherLimit() < 2:
		return unsupported(l, "gather lists")
	}
	return nil
}

func (l *link) gatherLimit() int { return min(sendSegments, l.qp.Sizes().SendSegments) }

// fitsFrame reports whether a message can be the one record of a Packed frame.
func (l *link) fitsFrame(o *op) bool {
	return wire.RecordOverhead+o.size <= l.packRoom && len(o.Local) < max(2, l.gatherLimit())
}
