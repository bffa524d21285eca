package flow

import (
	"errors"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

const (
	// ControlReceives is the number of receives that are kept for control frames.
	ControlReceives = 2
	// MinWindow is the number of data credits that a peer always keeps.
	MinWindow = 1
	// grantBatch is how many credits gather before a data frame grants them, in a window
	// of at least twice as many. Their receives are then posted together.
	grantBatch = 16
)

// Violations by the peer.
var (
	ErrNoCredit = errors.New("sent a frame without credit")
	ErrCounts   = errors.New("sent impossible credit counts")
)

// Credits is one side's account of both directions.
//
// A data frame costs a credit. Beside those, each side keeps two receives for
// control: one for an Update and one for a Reply. An Update may be sent only
// when the last has been acknowledged, which any frame can do; a Reply only to
// acknowledge one. So control flows when data cannot, and a Reply, which needs
// no acknowledgement, ends every exchange.
type Credits struct {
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

// NewCredits returns an account that has granted its whole window.
func NewCredits(window int) Credits { return Credits{window: window, granted: uint32(window)} }

// Start records the credits that the peer's handshake granted.
// A frame may have overtaken it.
func (c *Credits) Start(credits int) { c.limit = max(c.limit, uint32(credits)) }

// Available is the number of data frames that may be sent.
func (c *Credits) Available() int { return int(c.limit - c.spent) }

// Window is the number of data buffers that are kept for the peer.
func (c *Credits) Window() int { return c.window }

// Outstanding is the number of data frames that the peer may still send.
func (c *Credits) Outstanding() int { return int(c.granted - c.used) }

// Promised is the number of receives that must be posted before a stamped frame
// is sent.
func (c *Credits) Promised() int { return c.Outstanding() + ControlReceives }

// Receive accounts for a frame. A data frame is held until Release. If the peer
// handed credits back, the window shrinks, by the number returned.
func (c *Credits) Receive(h *wire.Header) (shrunk int, err error) {
	cost := uint32(0)
	if h.Kind.IsData() {
		cost = 1
	}
	spent, acked := h.Spent-c.used, h.UpdatesSeen-c.updatesAcked
	switch {
	case cost > c.granted-c.used || spent > c.granted-c.used:
		return 0, ErrNoCredit
	case spent < cost, h.Limit-c.limit > 1<<16, h.Limit-c.spent > 1<<16, acked > c.updatesSent-c.updatesAcked:
		return 0, ErrCounts
	case h.Kind == wire.Update && c.updatesSeen != c.updatesTold, h.Kind == wire.Reply && acked == 0:
		return 0, ErrNoCredit
	}
	c.limit, c.used, c.updatesAcked = h.Limit, h.Spent, h.UpdatesSeen
	c.held += int(cost)
	if h.Kind == wire.Update {
		c.updatesSeen++
	}
	if spent > cost {
		needed := max(MinWindow, c.Outstanding()+c.held)
		shrunk, c.window = c.window-needed, needed
	}
	return shrunk, nil
}

// Release frees a held frame's credit, to be granted again.
func (c *Credits) Release() { c.held-- }

// Grow widens the window.
func (c *Credits) Grow(n int) { c.window += n }

// Held is the number of data frames that have not been released.
func (c *Credits) Held() int { return c.held }

// Shrink narrows the window by a credit that is not granted, if there is one.
func (c *Credits) Shrink() bool {
	if c.window == MinWindow || c.grantable() == 0 {
		return false
	}
	c.window--
	return true
}

// HandBack gives up all credits but keep, or the minimum, and reports whether it
// had any to give. The next frame tells the peer.
func (c *Credits) HandBack(keep int) bool {
	spare := c.Available() - max(keep, MinWindow)
	c.spent += uint32(max(spare, 0))
	return spare > 0
}

func (c *Credits) grantable() int { return c.window - c.held - c.Outstanding() }

// ShouldGrant reports whether the credits to grant are worth a control frame.
func (c *Credits) ShouldGrant() bool {
	n := c.grantable()
	return n > 0 && (c.Outstanding() == 0 || 2*n >= c.window)
}

// OwesReply reports whether the peer's Update is unacknowledged. A side that is
// waiting for its peer replies at once; others leave it to their next frame.
func (c *Credits) OwesReply() bool { return c.updatesSeen != c.updatesTold }

// UpdateAcknowledged reports whether the peer has had our latest Update.
func (c *Credits) UpdateAcknowledged() bool { return c.updatesSent == c.updatesAcked }

// ControlKind returns the control frame that may be sent now, if any.
func (c *Credits) ControlKind() (wire.Kind, bool) {
	if c.OwesReply() {
		return wire.Reply, true
	}
	return wire.Update, c.UpdateAcknowledged()
}

// StampData accounts for sending a data frame, and fills in the counts. The caller has
// checked Available.
func (c *Credits) StampData(h *wire.Header) {
	c.spent++
	n := c.grantable()
	// Otherwise the peer's next frame would call for a control frame.
	if n >= grantBatch || 2*(n+1) >= c.window || c.Outstanding() <= 1 {
		c.granted += uint32(n)
	}
	c.updatesTold = c.updatesSeen
	h.UpdatesSeen, h.Limit, h.Spent = c.updatesSeen, c.granted, c.spent
}

// StampControl is StampData for a frame of ControlKind, which grants all that it can.
func (c *Credits) StampControl(h *wire.Header) {
	if h.Kind == wire.Update {
		c.updatesSent++
	}
	c.granted += uint32(c.grantable())
	c.updatesTold = c.updatesSeen
	h.UpdatesSeen, h.Limit, h.Spent = c.updatesSeen, c.granted, c.spent
}
