package loop

import (
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// A loan ends after a loanPeriod without input. So input waits for at most two of
	// them, once, if the guest does not come back.
	loanPeriod = 4 * time.Millisecond
	// worthwhileLoan is the number of reads that pay for making and ending a loan.
	worthwhileLoan = 64
	// readsPerLook bounds what a guest reads before it leaves the rest to the loop.
	readsPerLook = 16
	// A loan also ends if the loop was busy for more than one read in missShare of a period,
	// because those cost two wake-ups, and the loop is better at batches.
	missShare = 4
	// maxLoans bounds a loop's extra descriptors.
	maxLoans = 64
)

// loan is a descriptor that has left the loop's poller for the runtime's, where it wakes
// the guest's goroutine directly, as with package net.
type loan struct {
	watch *watch
	guest *Guest
	// file is a duplicate of the descriptor.
	file     *os.File
	raw      syscall.RawConn
	lookFunc func(uintptr) bool

	// These belong to whoever holds the loop.
	timer          verbs.Timer
	reads, checked int
	// missed counts the reads of this period that the loop has had to make.
	missed int

	mu sync.Mutex
	// A guest that is present is in Wait, and one that is parked may be asleep there.
	present, parked bool
	signalled       bool
	// expired means that the file's deadline is set, which is how a guest is woken.
	expired        bool
	recalled, over bool
}

// lend leaves the watch as it is if anything fails.
func (p *poller) lend(w *watch, g *Guest) {
	if w.want != verbs.Readable || w.slot.watch != w || len(p.loans) == maxLoans {
		return
	}
	fd, err := unix.FcntlInt(uintptr(w.slot.FD), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return
	}
	n := &loan{watch: w, guest: g, file: os.NewFile(uintptr(fd), "rdmareactor")}
	// Only a file that the runtime polls takes a deadline.
	n.raw, err = n.file.SyscallConn()
	if err != nil || n.file.SetReadDeadline(time.Time{}) != nil || p.net.Delete(w.slot.FD) != nil {
		_ = n.file.Close()
		return
	}
	n.lookFunc, n.timer, w.loan = n.look, p.loop.NewTimer(n.check), n
	p.loans[n] = struct{}{}
	n.timer.Reset(loanPeriod)
	g.loan.Store(n)
}

func (n *loan) check() {
	if n.reads == n.checked || n.crowded() {
		n.end()
		return
	}
	n.checked, n.missed = n.reads, 0
	n.timer.Reset(loanPeriod)
}

func (n *loan) crowded() bool { return n.missed > max(1, (n.reads-n.checked)/missShare) }

func (n *loan) end() {
	p, w := n.watch.poller, n.watch
	if w.loan != n {
		return
	}
	if p.net.AddRead(&w.slot.PollAttachment, false) != nil {
		// The kernel is short of memory. Until it is not, this timer polls.
		n.timer.Reset(loanPeriod)
		n.read()
		return
	}
	n.close()
}

// close ends the loan of a descriptor that the poller has back, or no longer wants.
func (n *loan) close() {
	g := n.guest
	n.watch.loan = nil
	delete(n.watch.poller.loans, n)
	n.timer.Stop()
	if n.reads < worthwhileLoan || n.crowded() {
		g.needed = min(2*max(minStreak, g.needed), maxStreak)
	} else {
		g.needed = 0
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.over = true
	if n.present {
		// Closing would wait for the guest, so that is left to it.
		n.wake()
	} else {
		_ = n.file.Close()
	}
	g.loan.Store(nil)
}

// read reports whether there was input. The caller holds the loop.
func (n *loan) read() bool {
	p := n.watch.poller
	if n.watch.loan != n {
		return false
	}
	p.gotInput = false
	n.watch.deliver(unix.EPOLLIN)
	if p.gotInput {
		n.reads++
	}
	return p.gotInput
}

// readOnLoop stands in for a guest that could not read to the end, since the runtime
// reports only new input.
func (n *loan) readOnLoop() {
	if n.read() {
		n.missed++
		n.guest.loop.Post(n.readOnLoop)
	}
}

func (n *loan) arrive() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.present, n.signalled = !n.over, false
	return n.present
}

func (n *loan) wait() {
	defer n.depart()
	// The only error is the deadline of wake.
	_ = n.raw.Read(n.lookFunc)
}

func (n *loan) depart() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.present, n.parked = false, false
	if n.over {
		_ = n.file.Close()
	} else if n.expired {
		n.expired = false
		_ = n.file.SetReadDeadline(time.Time{})
	}
}

// look reads what the descriptor has, and reports whether the wait is over.
func (n *loan) look(uintptr) bool {
	g := n.guest
	for reads := 0; !n.signalledElse(false); reads++ {
		if reads == readsPerLook || !g.Enter() {
			g.loop.Post(n.readOnLoop)
			break
		}
		if !g.finish(n) {
			break
		}
	}
	return n.signalledElse(true)
}

// signalledElse reports whether the wait is over, and notes whether the guest parks if not.
func (n *loan) signalledElse(park bool) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.parked = park && !n.signalled
	return n.signalled
}

func (n *loan) signal() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.wake()
}

func (n *loan) wake() {
	n.signalled = true
	if n.parked && !n.expired {
		n.expired = true
		_ = n.file.SetReadDeadline(time.Unix(1, 0))
	}
}

// recall reports whether the loop has yet to be asked to end the loan.
func (n *loan) recall() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	first := !n.present && !n.recalled
	n.recalled = n.recalled || first
	return first
}
