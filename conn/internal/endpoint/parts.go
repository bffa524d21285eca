package endpoint

import "github.com/rdmareactor/rdmareactor/conn/internal/wire"

// Part is the next bytes of a message, and never empty. It may lie in a ring, where the
// peer can still change it, so its only use is to be copied.
type Part []byte

// PartReceiver is a layer of this library to which the ends of large messages mean nothing.
// It is spared their reassembly, and the memory and the copy that this takes.
type PartReceiver interface {
	// ReceivePart must return.
	ReceivePart(Part)
}

// passPart hands over a fragment, unless it has to wait for the messages before it.
func (e *Endpoint) passPart(a *arrival) (taken bool, err error) {
	if e.ready.Len() > 0 || !e.unpaused() {
		return false, nil
	}
	part := a.body
	if a.kind == wire.First {
		start, err := wire.ParseLarge(a.kind, a.body, e.limits.MaxMessage)
		if err != nil {
			return false, err
		}
		part, e.partsLeft = start.Prefix, start.Size
		e.counters.addReceived(e.shared.totals, 1, start.Size)
	}
	if len(part) > e.partsLeft {
		return false, errOversized
	}
	e.partsLeft -= len(part)
	if len(part) > 0 {
		e.noteIntake()
		e.Parts.ReceivePart(part)
	}
	return true, nil
}
