package flow

import "container/list"

// firstStep is what a growing message starts with.
const firstStep = 32 << 10

// Reassembly shares out the memory of the large messages that are arriving.
//
// While memory is plentiful a message gets its whole size at once. Otherwise it
// grows as its bytes come, so that a slow sender holds little. Growing messages
// could deadlock, each with a part of what it needs, so a reserve is kept back
// from them. It goes out in whole messages, in order, and one can always finish.
//
// A message whose connection is waiting to resume can be parked. It then counts
// against a second limit of the same size, and holds up no other.
type Reassembly struct {
	limit int
	// shared is held outside the reserve, and reserved within it.
	shared, reserved, parked int
	// largest is the size of the largest message since there were none.
	largest, claims int
	// Those who hold memory go first, because the others may be waiting for it.
	holding, starting list.List
}

// NewReassembly returns a budget of limit bytes.
func NewReassembly(limit int) *Reassembly { return &Reassembly{limit: limit} }

// Claim is one message's share.
type Claim struct {
	budget *Reassembly
	wake   func()
	size   int
	held   int
	// inReserve means that held is part of the reserve.
	inReserve bool
	// parked is what the message has outside the budget, until it needs more.
	parked int
	place  *list.Element
}

// Begin starts a claim for a message of size bytes, which is at most the limit.
// Wake says that Grow is worth trying again, and must not call the budget.
func (b *Reassembly) Begin(c *Claim, size int, wake func()) {
	*c = Claim{budget: b, wake: wake, size: size}
	b.largest, b.claims = max(b.largest, size), b.claims+1
}

// Contended reports whether a message is waiting for memory.
func (b *Reassembly) Contended() bool { return b.first() != nil }

// Used returns the bytes that are held.
func (b *Reassembly) Used() int { return b.shared + b.reserved }

func (b *Reassembly) first() *Claim {
	for _, line := range [...]*list.List{&b.holding, &b.starting} {
		if line.Len() > 0 {
			return line.Front().Value.(*Claim)
		}
	}
	return nil
}

// wakeFirst wakes the head of each line, since a small start may fit where the
// growth of a large message does not.
func (b *Reassembly) wakeFirst() {
	for _, line := range [...]*list.List{&b.holding, &b.starting} {
		if line.Len() > 0 {
			line.Front().Value.(*Claim).wake()
		}
	}
}

// Waiting reports whether the claim is in line.
func (c *Claim) Waiting() bool { return c.place != nil }

// Held returns the claim's bytes.
func (c *Claim) Held() int { return max(c.held, c.parked) }

// Grow reports whether the claim now holds at least need bytes, which is at most
// its size. If not, it keeps its place in line until it succeeds or ends.
func (c *Claim) Grow(need int) bool {
	if need <= c.Held() {
		return true
	}
	b := c.budget
	reserve := max(b.largest, b.limit/4)
	room := min(b.limit-reserve, b.limit-b.reserved) - b.shared
	step := min(c.size, max(need, firstStep, 2*c.Held()))
	if 3*(b.shared-c.held+c.size) <= b.limit-reserve {
		step = c.size
	}
	first := b.first()
	inTurn := first == nil || first == c || (c.held > 0 && b.holding.Len() == 0)
	switch {
	// Leaving half as much as it holds keeps room for smaller messages.
	case step-c.held+step/2 <= room:
		b.shared, c.held = b.shared+step-c.held, step
	case inTurn && b.reserved+c.size <= reserve && b.Used()-c.held+c.size <= b.limit:
		b.shared, b.reserved, c.held, c.inReserve = b.shared-c.held, b.reserved+c.size, c.size, true
	case c.place != nil:
		return false
	case c.held > 0:
		c.place = b.holding.PushBack(c)
		return false
	default:
		c.place = b.starting.PushBack(c)
		return false
	}
	b.parked, c.parked = b.parked-c.parked, 0
	c.leaveLine()
	return true
}

// Park makes way for the messages that wait, and reports false if there is no room for that.
func (c *Claim) Park() bool {
	b := c.budget
	if b.parked+c.held > b.limit {
		return false
	}
	b.parked, c.parked = b.parked+c.held, c.parked+c.held
	c.giveBack()
	return true
}

func (c *Claim) giveBack() {
	if c.inReserve {
		c.budget.reserved -= c.held
	} else {
		c.budget.shared -= c.held
	}
	c.held, c.inReserve = 0, false
	c.leaveLine()
}

func (c *Claim) leaveLine() {
	b := c.budget
	if c.place != nil {
		// A list ignores the elements of another.
		b.holding.Remove(c.place)
		b.starting.Remove(c.place)
		c.place = nil
	}
	b.wakeFirst()
}

// End gives everything back. It does nothing to a claim that has not begun.
func (c *Claim) End() {
	b := c.budget
	if b == nil {
		return
	}
	b.parked -= c.parked
	b.claims--
	if b.claims == 0 {
		b.largest = 0
	}
	c.giveBack()
	*c = Claim{}
}
