// Package budget shares out reassembly memory. A message reserves its whole size
// or nothing, in order of arrival, so that partial messages cannot deadlock and
// a stream of small ones cannot starve a large one.
package budget

import "slices"

// Claimant is something that waits for memory.
type Claimant interface {
	comparable
	// Wake says that Reserve is worth trying again. It must not call the budget.
	Wake()
}

// Budget is a number of bytes and the line of those who wait for some.
type Budget[C Claimant] struct {
	free    int
	waiting []C
}

// New returns a budget of limit bytes.
func New[C Claimant](limit int) Budget[C] { return Budget[C]{free: limit} }

// Reserve takes n bytes if they are free and it is c's turn. Otherwise c keeps
// its place in line until it succeeds or calls Withdraw.
func (b *Budget[C]) Reserve(c C, n int) bool {
	if n <= b.free && (len(b.waiting) == 0 || b.waiting[0] == c) {
		b.free -= n
		b.Withdraw(c)
		return true
	}
	if !slices.Contains(b.waiting, c) {
		b.waiting = append(b.waiting, c)
	}
	return false
}

// Withdraw takes c out of the line, if it is there.
func (b *Budget[C]) Withdraw(c C) {
	if i := slices.Index(b.waiting, c); i >= 0 {
		b.waiting = slices.Delete(b.waiting, i, i+1)
		b.wakeFirst()
	}
}

// Release returns n bytes.
func (b *Budget[C]) Release(n int) {
	b.free += n
	b.wakeFirst()
}

func (b *Budget[C]) wakeFirst() {
	if len(b.waiting) > 0 {
		b.waiting[0].Wake()
	}
}
