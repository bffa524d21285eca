package device

import (
	"slices"
	"sync"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Region is memory outside the pool that any loop may use on any device. It is
// registered with each at its first use there. Its methods may be called
// anywhere.
type Region struct {
	mem    []byte
	access verbs.Access
	done   chan struct{}
	// whole is set if this is a Part of another region.
	whole *Region

	mu       sync.Mutex
	users    int
	released bool
	finished bool
	devices  []*Device
	// loans holds those not yet revoked, and loanIndex their positions.
	loans     []Loan
	loanIndex map[Loan]int
}

// Loan is a use of a registered region that lasts until it is revoked. Values must
// be comparable.
type Loan interface {
	// Revoke starts to end the use. It may be called anywhere.
	Revoke()
}

// NewRegion describes mem, which must not be empty.
func NewRegion(mem []byte, access verbs.Access) *Region {
	return &Region{mem: mem, access: access, done: make(chan struct{})}
}

// Part returns a range of the region that is registered on its own, or nil if the region
// has been released. It is released with the region, which is not done before it is.
func (r *Region) Part(offset, length int) *Region {
	if !r.Acquire() {
		return nil
	}
	p := NewRegion(r.mem[offset:offset+length:offset+length], r.access)
	p.whole = r
	r.AddLoan(part{p})
	return p
}

// part is a Part as its whole sees it.
type part struct{ region *Region }

func (p part) Revoke() { p.region.Release() }

// Bytes returns the memory.
func (r *Region) Bytes() []byte { return r.mem }

// Access returns the region's rights.
func (r *Region) Access() verbs.Access { return r.access }

// Acquire counts one more user, unless the region has been released.
func (r *Region) Acquire() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.released {
		r.users++
	}
	return !r.released
}

// Drop undoes one Acquire.
func (r *Region) Drop() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.users--
	r.deregisterIfUnused()
}

// AddLoan has Release revoke a user's loan, at once if it came first.
func (r *Region) AddLoan(l Loan) {
	r.mu.Lock()
	released := r.released
	if !released {
		if r.loanIndex == nil {
			r.loanIndex = map[Loan]int{}
		}
		r.loanIndex[l] = len(r.loans)
		r.loans = append(r.loans, l)
	}
	r.mu.Unlock()
	if released {
		l.Revoke()
	}
}

// RemoveLoan undoes AddLoan.
func (r *Region) RemoveLoan(l Loan) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.removeLoan(l)
}

func (r *Region) removeLoan(l Loan) {
	i, ok := r.loanIndex[l]
	if !ok {
		return
	}
	last := len(r.loans) - 1
	r.loans[i], r.loanIndex[r.loans[last]] = r.loans[last], i
	r.loans[last], r.loans = nil, r.loans[:last]
	delete(r.loanIndex, l)
}

// Release refuses new users, and deregisters the memory when the last has gone.
func (r *Region) Release() {
	r.mu.Lock()
	first := !r.released
	r.released = true
	if first {
		r.deregisterIfUnused()
	}
	r.mu.Unlock()
	if first {
		r.revokeLoans()
	}
}

// revokeLoans revokes a batch of loans, and leaves the rest to one of the loops
// that have the region, since the caller may be a loop itself.
func (r *Region) revokeLoans() {
	r.mu.Lock()
	batch := slices.Clone(r.loans[max(0, len(r.loans)-loop.BatchSize):])
	for _, l := range slices.Backward(batch) {
		r.removeLoan(l)
	}
	// A region that is lent only in parts is on no device.
	more := len(r.loans) > 0
	if more && len(r.devices) > 0 {
		more = !r.devices[0].hub.loop.Post(r.revokeLoans)
	}
	r.mu.Unlock()
	for _, l := range batch {
		l.Revoke()
	}
	if more {
		r.revokeLoans()
	}
}

// Done is closed when the region is released and no device has it.
func (r *Region) Done() <-chan struct{} { return r.done }

func (r *Region) deregisterIfUnused() {
	if !r.released || r.users > 0 {
		return
	}
	for _, d := range r.devices {
		// A loop ends only after its devices have left this list.
		d.hub.loop.Post(func() { d.deregister(r) })
	}
	r.finishIfFree()
}

func (r *Region) finishIfFree() {
	if r.released && r.users == 0 && len(r.devices) == 0 && !r.finished {
		r.finished = true
		close(r.done)
		if r.whole != nil {
			r.whole.RemoveLoan(part{r})
			r.whole.Drop()
		}
	}
}

func (r *Region) addDevice(d *Device) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.devices = append(r.devices, d)
}

func (r *Region) removeDevice(d *Device) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.devices = slices.DeleteFunc(r.devices, func(other *Device) bool { return other == d })
	r.finishIfFree()
}
