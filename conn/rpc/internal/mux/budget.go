package mux

import (
	"container/list"
	"sync"
	"sync/atomic"
)

// Budget limits what the connections of a server, or of a client, hold for their peers.
//
// While less than half of it is taken, and a quarter by one connection, memory is plentiful
// and every message goes on. Beyond that the windows are at their smallest, and
// half-received messages take turns at the reserve, whose holder can always finish.
// Its methods may be called anywhere.
type Budget struct {
	limit int64
	// firm means that nothing is taken beyond the limit.
	firm bool
	// total includes whole, the messages that are complete and so will be given back.
	total, whole atomic.Int64
	// waiting copies whether queue has anything.
	waiting atomic.Bool

	mu sync.Mutex
	// queue holds each *Account that waits for the reserve.
	queue  list.List
	holder *Account
}

// NewBudget returns a budget for messages of up to a quarter of limit. One that is not firm
// only slows its peers down, which suits an end that asked for all that it gets.
func NewBudget(limit int, firm bool) *Budget { return &Budget{limit: int64(limit), firm: firm} }

// Held returns the bytes that are taken.
func (b *Budget) Held() int { return int(b.total.Load()) }

// Account is one connection's share of a Budget. Its methods may be called anywhere.
type Account struct {
	budget *Budget
	held   atomic.Int64
	wake   func()
	// Budget.mu guards listEntry.
	listEntry *list.Element
}

// Fits reports whether the connection may hold so much more. The last eighth of the limit
// is kept for connections that hold little.
func (a *Account) Fits(bytes int) bool {
	b := a.budget
	limit := b.limit
	if a.held.Load() >= limit/8 {
		limit -= limit / 8
	}
	return !b.firm || b.total.Load()+int64(bytes) <= limit
}

// Hold counts whole messages, or with a negative number gives them back.
func (a *Account) Hold(bytes int) {
	a.budget.whole.Add(int64(bytes))
	a.holdPartial(bytes)
}

func (a *Account) holdPartial(bytes int) {
	b := a.budget
	a.held.Add(int64(bytes))
	total := b.total.Add(int64(bytes))
	if bytes >= 0 || !b.waiting.Load() {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.handOnLocked()
	if total < b.limit/2 && total-int64(bytes) >= b.limit/2 {
		for at := b.queue.Front(); at != nil; at = at.Next() {
			at.Value.(*Account).wake()
		}
	}
}

// plenty returns how much more the connection can take before memory is short.
func (a *Account) plenty() int {
	b := a.budget
	return int(min(b.limit/2-b.total.Load(), b.limit/4-a.held.Load()))
}

// reserve reports whether the account holds the reserve. If not, it is woken when it does.
func (a *Account) reserve() bool {
	b := a.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.holder != a && a.listEntry == nil {
		a.listEntry = b.queue.PushBack(a)
		b.waiting.Store(true)
		b.handOnLocked()
	}
	return b.holder == a
}

// unreserve gives up the reserve, or the wait for it.
func (a *Account) unreserve() {
	b := a.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	b.dequeueLocked(a)
	if b.holder == a {
		b.holder = nil
		b.handOnLocked()
	}
}

func (b *Budget) dequeueLocked(a *Account) {
	if a.listEntry != nil {
		b.queue.Remove(a.listEntry)
		a.listEntry = nil
		b.waiting.Store(b.queue.Len() > 0)
	}
}

// handOnLocked holds the reserve back only for memory that will be given back without it.
func (b *Budget) handOnLocked() {
	crowded := b.firm && b.whole.Load() >= b.limit/4 && b.total.Load() >= b.limit/8*5
	if b.holder != nil || b.queue.Len() == 0 || crowded {
		return
	}
	b.holder = b.queue.Front().Value.(*Account)
	b.dequeueLocked(b.holder)
	b.holder.wake()
}
