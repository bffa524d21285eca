package device

import (
	"slices"
	"sync"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// Region is memory outside the pool that any loop may use on any device. It is
// registered with each at its first use there. Its methods may be called
// anywhere.
type Region struct {
	mem    []byte
	access verbs.Access
	done   chan struct{}

	mu       sync.Mutex
	users    int
	released bool
	finished bool
	devices  []*Device
	loans    []Loan
}

// Loan is a use of a region that lasts until it is revoked.
type Loan interface {
	// Recall starts to end the use. It may be called anywhere.
	Recall()
}

// NewRegion describes mem, which must not be empty.
func NewRegion(mem []byte, access verbs.Access) *Region {
	return &Region{mem: mem, access: access, done: make(chan struct{})}
}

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

// AddLoan has Release recall a user's loan, at once if it came first.
func (r *Region) AddLoan(l Loan) {
	r.mu.Lock()
	r.loans = append(r.loans, l)
	released := r.released
	r.mu.Unlock()
	if released {
		l.Recall()
	}
}

// RemoveLoan undoes AddLoan.
func (r *Region) RemoveLoan(l Loan) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if i := slices.Index(r.loans, l); i >= 0 {
		r.loans = slices.Delete(r.loans, i, i+1)
	}
}

// Release refuses new users, and deregisters the memory when the last has gone.
func (r *Region) Release() {
	r.mu.Lock()
	loans := slices.Clone(r.loans)
	if !r.released {
		r.released = true
		r.deregisterIfUnused()
	}
	r.mu.Unlock()
	for _, l := range loans {
		l.Recall()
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
