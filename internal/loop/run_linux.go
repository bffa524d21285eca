package loop

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"time"

	"golang.org/x/sys/unix"
)

func (l *Loop) start() error {
	p, err := openPoller(l)
	if err != nil {
		return err
	}
	l.poller = p
	l.asleep.Store(true)
	// A spinning loop would keep the only processor from every other goroutine.
	if runtime.GOMAXPROCS(0) == 1 {
		l.cfg.Spin = 0
		p.sleeper.fd = -1
	}
	started := make(chan error)
	go func() {
		err := pin(l.cfg.CPUs)
		if err != nil {
			p.close()
			started <- err
			return
		}
		p.stopWatchdog = p.watchdog.start(l.logger)
		started <- nil
		p.serve()
	}()
	return <-started
}

// serve runs the loop to its end, or until runtime.Goexit takes its goroutine.
func (p *poller) serve() {
	ended := false
	defer func() {
		value := recover()
		if value != nil {
			panic(value)
		}
		if !ended {
			go p.restart()
		}
	}()
	number := goroutineNumber()
	p.loop.goroutine.Store(number)
	loopGoroutines.Store(number, nil)
	defer loopGoroutines.Delete(number)
	// A truncated file mapping must fail one operation, not the process.
	debug.SetPanicOnFault(true)
	p.run()
	ended = true
	p.stopWatchdog()
	p.close()
	close(p.loop.done)
}

// restart continues a loop whose goroutine has exited in the middle of a turn.
func (p *poller) restart() {
	l := p.loop
	if !l.exitReported {
		l.logger.Error("runtime.Goexit was called on the loop, outside a callback")
	}
	err := pin(l.cfg.CPUs)
	if err != nil {
		l.logger.Warn("the loop continues unpinned", "error", err)
	}
	l.resume()
	p.inTurn = false
	p.watchdog.reset()
	// The rest of the poller's batch is lost, and edge-triggered events do not come
	// again. Firing the timerfd starts a turn and arms it again.
	l.armedFor = l.Now()
	p.setTimer(0)
	l.held.Unlock()
	p.serve()
}

// pin never unlocks the thread, so that it ends with the loop and its affinity
// reaches no other goroutine.
func pin(cpus []int) error {
	if len(cpus) == 0 {
		return nil
	}
	var set unix.CPUSet
	for _, cpu := range cpus {
		if cpu >= 0 {
			set.Set(cpu)
		}
		if cpu < 0 || !set.IsSet(cpu) {
			return fmt.Errorf("cannot pin the loop to CPU %d: no such CPU", cpu)
		}
	}
	runtime.LockOSThread()
	err := unix.SchedSetaffinity(0, &set)
	if err != nil {
		return fmt.Errorf("cannot pin the loop to CPUs %v (are they online and allowed?): %w", cpus, err)
	}
	return nil
}

// begin opens a turn that real activity started.
func (p *poller) begin() {
	l := p.loop
	p.inTurn, l.entered, l.overtime = true, budget{}, false
	p.watchdog.enter()
	if l.spinning {
		p.active = true
		return
	}
	l.asleep.Store(false)
	if l.cfg.Spin > 0 {
		l.spinning, p.active = true, true
		p.keepAwake(true)
	}
}

// yieldsPerTurn keeps a job that always gives way from shutting out the descriptors.
const yieldsPerTurn = 8

// end finishes a turn, and reports whether the loop goes on.
func (p *poller) end() bool {
	l := p.loop
	more := l.turn()
	for yields := 1; l.pastYield.Len() > 0; yields++ {
		for p.yieldBriefly(); l.pastYield.Len() > 0; {
			e := l.pastYield.Pop()
			if e.job != nil {
				e.job.Schedule()
			} else {
				l.Defer(e.fn)
			}
		}
		more = more || yields == yieldsPerTurn || l.turn()
	}
	p.inTurn = false
	p.watchdog.leave()
	if !more && l.tryEnd() {
		return false
	}
	if l.spinning {
		if l.yield.Load() {
			l.yield.Store(false)
			runtime.Gosched()
		}
		return true
	}
	p.rest(more)
	return true
}

const (
	// briefYield is the longest that the goroutines which the loop lets go first should take.
	briefYield = 200 * time.Microsecond
	// maxYieldPause keeps a suspension of the process from ending the yields for long.
	maxYieldPause = time.Second
)

// yieldBriefly lets woken goroutines run, unless the processors have lately been busy.
func (p *poller) yieldBriefly() {
	start := time.Since(epoch)
	if start < p.noYieldUntil || !p.loop.yield.Swap(false) {
		return
	}
	runtime.Gosched()
	end := time.Since(epoch)
	p.noYieldUntil = end + pauseAfterYield(end-start)
}

// pauseAfterYield returns how long to go without a yield after one that took this long.
func pauseAfterYield(took time.Duration) time.Duration {
	if took <= briefYield {
		return 0
	}
	return min(100*took, maxYieldPause)
}

// rest lets the poller sleep, unless there is more to do.
func (p *poller) rest(more bool) {
	l := p.loop
	if !more {
		l.asleep.Store(true)
		more = l.hasPosted.Load() && l.asleep.CompareAndSwap(true, false)
	}
	if more {
		p.wake()
	}
}

// maxTries bounds how long the busiest watch keeps the poller from the other descriptors.
const maxTries = 16

// readBusiest reads ahead of the poller, which takes one system call off the way
// of each message.
func (p *poller) readBusiest() {
	l := p.loop
	p.watchdog.enter()
	p.gotInput = false
	for i := 0; i < p.tries && !p.gotInput && !l.Busy(); i++ {
		p.busiest.deliver(unix.EPOLLIN)
	}
	p.watchdog.leave()
	if p.gotInput || l.Busy() {
		p.begin()
	}
}

// rescheduleEvery is less than the 10 ms after which the runtime preempts a
// goroutine. Doing that to one in a system call has its monitor thread wake every
// 20 µs for a while, on a core that spinning needs.
const rescheduleEvery = 7 * time.Millisecond

// The spinners may start turnsPerPoll turns at a time, for up to timePerPoll, before the
// descriptors are looked at again. That costs a system call, which takes longer than a turn.
const (
	turnsPerPoll = 16
	timePerPoll  = 50 * time.Microsecond
)

// spin runs each time the poller looks at its descriptors during a spin.
func (p *poller) spin() bool {
	l := p.loop
	if !l.spinning {
		return true
	}
	now := time.Since(epoch)
	if p.active {
		p.active, p.lastActive = false, now
	}
	if now-p.rescheduled > rescheduleEvery {
		p.rescheduled = now
		runtime.Gosched()
	}
	for turns := 1; ; turns++ {
		if l.Busy() {
			p.begin()
			break
		}
		// The spinners take turns to go first, so that a busy one starves no other.
		for i := 0; i < len(l.spinners) && !p.inTurn; i++ {
			l.spinners[(p.firstSpinner+i)%len(l.spinners)].Spin(p.beginFunc)
		}
		if !p.inTurn || (turns%turnsPerPoll == 0 && time.Since(epoch)-now > timePerPoll) {
			break
		}
		if !p.end() {
			return false
		}
	}
	p.firstSpinner++
	if !p.inTurn {
		p.readBusiest()
	}
	if p.inTurn {
		return p.end()
	}
	if p.active || now-p.lastActive < l.cfg.Spin {
		// What we wait for may be queued on this very core: a woken goroutine's
		// thread, or the kernel's worker for a software device.
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
		return true
	}
	l.spinning = false
	p.keepAwake(false)
	for _, s := range l.spinners {
		s.Rest()
	}
	p.watchdog.enter()
	return p.end()
}
