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
	// A direct watch ends after a directPeriod without input. So input waits for at most two of
	// them, once, if the assist does not come back.
	directPeriod = 4 * time.Millisecond
	// worthwhileReads is the number of reads that pay for making and ending a direct watch.
	worthwhileReads = 64
	// readsPerLook bounds what an assist reads before it leaves the rest to the loop.
	readsPerLook = 16
	// A direct watch also ends if the loop was busy for more than one read in missShare of a period,
	// because those cost two wake-ups, and the loop is better at batches.
	missShare = 4
	// maxDirectWatches bounds a loop's extra descriptors.
	maxDirectWatches = 64
)

// directWatch is a descriptor that has left the loop's poller for the runtime's, where it wakes
// the assist's goroutine directly, as with package net.
type directWatch struct {
	watch  *watch
	assist *Assist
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
	// An assist that is present is in Wait, and one that is parked may be asleep there.
	present, parked bool
	signalled       bool
	// expired means that the file's deadline is set, which is how an assist is woken.
	expired        bool
	recalled, over bool
}

// watchDirectly leaves the watch as it is if anything fails.
func (p *poller) watchDirectly(w *watch, a *Assist) {
	if w.want != verbs.Readable || w.slot.watch != w || len(p.directWatches) == maxDirectWatches {
		return
	}
	fd, err := unix.FcntlInt(uintptr(w.slot.FD), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return
	}
	d := &directWatch{watch: w, assist: a, file: os.NewFile(uintptr(fd), "rdmareactor")}
	// Only a file that the runtime polls takes a deadline.
	d.raw, err = d.file.SyscallConn()
	if err != nil || d.file.SetReadDeadline(time.Time{}) != nil || p.net.Delete(w.slot.FD) != nil {
		_ = d.file.Close()
		return
	}
	d.lookFunc, d.timer, w.directWatch = d.look, p.loop.NewTimer(d.check), d
	p.directWatches[d] = struct{}{}
	d.timer.Reset(directPeriod)
	a.directWatch.Store(d)
}

func (d *directWatch) check() {
	if d.reads == d.checked || d.crowded() {
		d.end()
		return
	}
	d.checked, d.missed = d.reads, 0
	d.timer.Reset(directPeriod)
}

func (d *directWatch) crowded() bool { return d.missed > max(1, (d.reads-d.checked)/missShare) }

func (d *directWatch) end() {
	p, w := d.watch.poller, d.watch
	if w.directWatch != d {
		return
	}
	if p.net.AddRead(&w.slot.PollAttachment, false) != nil {
		// The kernel is short of memory. Until it is not, this timer polls.
		d.timer.Reset(directPeriod)
		d.read()
		return
	}
	d.close()
}

// close ends the direct watch of a descriptor that the poller has back, or no longer wants.
func (d *directWatch) close() {
	a := d.assist
	d.watch.directWatch = nil
	delete(d.watch.poller.directWatches, d)
	d.timer.Stop()
	if d.reads < worthwhileReads || d.crowded() {
		a.needed = min(2*max(minStreak, a.needed), maxStreak)
	} else {
		a.needed = 0
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.over = true
	if d.present {
		// Closing would wait for the assist, so that is left to it.
		d.wake()
	} else {
		_ = d.file.Close()
	}
	a.directWatch.Store(nil)
}

// read reports whether there was input. The caller holds the loop.
func (d *directWatch) read() bool {
	p := d.watch.poller
	if d.watch.directWatch != d {
		return false
	}
	p.gotInput = false
	d.watch.deliver(unix.EPOLLIN)
	if p.gotInput {
		d.reads++
	}
	return p.gotInput
}

// readOnLoop stands in for an assist that could not read to the end, since the runtime
// reports only new input.
func (d *directWatch) readOnLoop() {
	if d.read() {
		d.missed++
		d.assist.loop.Post(d.readOnLoop)
	}
}

func (d *directWatch) arrive() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.present, d.signalled = !d.over, false
	return d.present
}

func (d *directWatch) wait() {
	defer d.depart()
	// The only error is the deadline of wake.
	_ = d.raw.Read(d.lookFunc)
}

func (d *directWatch) depart() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.present, d.parked = false, false
	if d.over {
		_ = d.file.Close()
	} else if d.expired {
		d.expired = false
		_ = d.file.SetReadDeadline(time.Time{})
	}
}

// look reads what the descriptor has, and reports whether the wait is over.
func (d *directWatch) look(uintptr) bool {
	a := d.assist
	for reads := 0; !d.signalledElse(false); reads++ {
		if reads == readsPerLook || !a.Enter() {
			a.loop.Post(d.readOnLoop)
			break
		}
		if !a.finish(d) {
			break
		}
	}
	return d.signalledElse(true)
}

// signalledElse reports whether the wait is over, and notes whether the assist parks if not.
func (d *directWatch) signalledElse(park bool) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.parked = park && !d.signalled
	return d.signalled
}

func (d *directWatch) signal() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.wake()
}

func (d *directWatch) wake() {
	d.signalled = true
	if d.parked && !d.expired {
		d.expired = true
		_ = d.file.SetReadDeadline(time.Unix(1, 0))
	}
}

// recall reports whether the loop has yet to be asked to end the direct watch.
func (d *directWatch) recall() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	first := !d.present && !d.recalled
	d.recalled = d.recalled || first
	return first
}
