// Package credit is the flow control of a managed connection, without its I/O.
//
// A data frame costs a credit. Beside those, each side keeps two receives for
// control: one for an Update and one for a Reply. An Update may be sent only
// when the last has been acknowledged, which any frame can do; a Reply only to
// acknowledge one. So control flows when data cannot, and a Reply, which needs
// no acknowledgement, ends every exchange.
package credit

import (
	"errors"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

const (
	// Control is the number of receives that are kept for control frames.
	Control = 2
	// MinWindow is the number of data credits that a peer always keeps.
	MinWindow = 1
)

// Violations by the peer.
var (
	ErrNoCredit = errors.New("sent a frame without credit")
	ErrCounts   = errors.New("sent impossible credit counts")
)

// Flow is one side's account of both directions.
type Flow struct {
	// The peer has granted limit, of which we have spent some.
	limit, spent uint32
	// We have granted granted, of which the peer has used some.
	granted, used uint32
	// window is the number of data buffers that we keep for the peer, and held
	// the number that hold its undelivered or retained messages.
	window, held int

	updatesSent, updatesAcked uint8
	updatesSeen, updatesTold  uint8
}

// New returns a flow that has granted its whole window.
func New(window int) Flow { return Flow{window: window, granted: uint32(window)} }

// Start records the credits that the peer's handshake granted.
// A frame may have overtaken it.
func (f *Flow) Start(credits int) { f.limit = max(f.limit, uint32(credits)) }

// Credits is the number of data frames that may be sent.
func (f *Flow) Credits() int { return int(f.limit - f.spent) }

// Window is the number of data buffers that are kept for the peer.
func (f *Flow) Window() int { return f.window }

// Outstanding is the number of data frames that the peer may still send.
func (f *Flow) Outstanding() int { return int(f.granted - f.used) }

// Promised is the number of receives that must be posted before a stamped frame
// is sent.
func (f *Flow) Promised() int { return f.Outstanding() + Control }

// Receive accounts for a frame. A data frame is held until Release. If the peer
// handed credits back, the window shrinks, by the number returned.
func (f *Flow) Receive(h *wire.Header) (shrunk int, err error) {
	cost := uint32(0)
	if h.Kind.IsData() {
		cost = 1
	}
	spent, acked := h.Spent-f.used, h.UpdatesSeen-f.updatesAcked
	switch {
	case cost > f.granted-f.used || spent > f.granted-f.used:
		return 0, ErrNoCredit
	case spent < cost, h.Limit-f.limit > 1<<16, h.Limit-f.spent > 1<<16, acked > f.updatesSent-f.updatesAcked:
		return 0, ErrCounts
	case h.Kind == wire.Update && f.updatesSeen != f.updatesTold, h.Kind == wire.Reply && acked == 0:
		return 0, ErrNoCredit
	}
	f.limit, f.used, f.updatesAcked = h.Limit, h.Spent, h.UpdatesSeen
	f.held += int(cost)
	if h.Kind == wire.Update {
		f.updatesSeen++
	}
	if spent > cost {
		needed := max(MinWindow, f.Outstanding()+f.held)
		shrunk, f.window = f.window-needed, needed
	}
	return shrunk, nil
}

// Release frees a held frame's credit, to be granted again.
func (f *Flow) Release() { f.held-- }

// Grow widens the window.
func (f *Flow) Grow(n int) { f.window += n }

// Held is the number of data frames that have not been released.
func (f *Flow) Held() int { return f.held }

// Shrink narrows the window by a credit that is not granted, if there is one.
func (f *Flow) Shrink() bool {
	if f.window == MinWindow || f.grantable() == 0 {
		return false
	}
	f.window--
	return true
}

// HandBack gives up all credits but keep, or the minimum, and reports whether it
// had any to give. The next frame tells the peer.
func (f *Flow) HandBack(keep int) bool {
	spare := f.Credits() - max(keep, MinWindow)
	f.spent += uint32(max(spare, 0))
	return spare > 0
}

func (f *Flow) grantable() int { return f.window - f.held - f.Outstanding() }

// ShouldGrant reports whether the credits to grant are worth a control frame.
func (f *Flow) ShouldGrant() bool {
	n := f.grantable()
	return n > 0 && (f.Outstanding() == 0 || 2*n >= f.window)
}

// OwesReply reports whether the peer's Update is unacknowledged. A side that is
// waiting for its peer replies at once; others leave it to their next frame.
func (f *Flow) OwesReply() bool { return f.updatesSeen != f.updatesTold }

// ControlKind returns the control frame that may be sent now, if any.
func (f *Flow) ControlKind() (wire.Kind, bool) {
	if f.OwesReply() {
		return wire.Reply, true
	}
	return wire.Update, f.updatesSent == f.updatesAcked
}

// Stamp accounts for sending a frame of h's kind, grants all that it can, and
// fills in the counts. The caller has checked Credits or ControlKind.
func (f *Flow) Stamp(h *wire.Header) {
	if h.Kind.IsData() {
		f.spent++
	} else if h.Kind == wire.Update {
		f.updatesSent++
	}
	f.granted += uint32(f.grantable())
	f.updatesTold = f.updatesSeen
	h.UpdatesSeen, h.Limit, h.Spent = f.updatesSeen, f.granted, f.spent
}
