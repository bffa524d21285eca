package loop

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// line is the least connection with an assist: it counts the bytes of a socket.
type line struct {
	assist    Assist
	job       Job
	watch     verbs.Watch
	ours, far int
	// onInput runs in the watch's callback.
	onInput func()
	// byAssist counts the turns that did not run on the loop's goroutine.
	byAssist atomic.Int32
	pending  int

	mu            sync.Mutex
	changed       sync.Cond
	arrived, sent int
}

func newLine(t *testing.T, l *Loop, onInput func()) *line {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	c := &line{ours: fds[0], far: fds[1], onInput: onInput}
	c.changed.L = &c.mu
	c.assist.Init(l)
	c.job.Init(l, Flush, func() {
		if !l.OnLoop() {
			c.byAssist.Add(1)
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.arrived, c.pending = c.arrived+c.pending, 0
		c.assist.Delivered(true)
		c.changed.Signal()
		c.assist.Signal()
	})
	c.watch, err = Call(t.Context(), l, func() (verbs.Watch, error) { return l.Watch(c.ours, verbs.Readable, c.read) })
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		c.stop(t)
		_ = unix.Close(c.far)
	})
	return c
}

// read takes one byte, so that a burst needs many calls.
func (c *line) read(verbs.Readiness) {
	n, _ := unix.Read(c.ours, make([]byte, 1))
	if n > 0 {
		c.pending++
		c.watch.Favour()
		c.job.Schedule()
		c.onInput()
	}
}

func (c *line) stop(t *testing.T) {
	l, done := c.assist.loop, make(chan struct{})
	l.Post(func() {
		if c.ours >= 0 {
			c.watch.Stop()
			_ = unix.Close(c.ours)
		}
		c.ours = -1
		close(done)
	})
	await(t, l, done)
}

// exchange sends n bytes and waits for them, as an assist if that is allowed.
func (c *line) exchange(n int, mayVisit bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, _ = unix.Write(c.far, make([]byte, n))
	for c.sent += n; c.arrived < c.sent; {
		if !mayVisit || !c.assist.Wait(&c.mu) {
			c.changed.Wait()
		}
	}
}

func (c *line) borrow(t *testing.T) {
	before := c.byAssist.Load()
	for i := 0; c.byAssist.Load() == before; i++ {
		c.exchange(1, true)
		if i == 100*maxStreak {
			t.Fatal("the assist never did the work")
		}
	}
}

func TestAssistRunsItsOwnJobAndLeavesOtherWorkToTheLoop(t *testing.T) {
	l := startLoop(t, Config{})
	var (
		others sync.WaitGroup
		job    Job
	)
	other := func() {
		if !l.OnLoop() {
			t.Error("an assist ran work that is not its own")
		}
		others.Done()
	}
	job.Init(l, Flush, other)
	for _, start := range []func(){
		func() { l.Schedule(Poll, other) },
		func() { l.Schedule(Flush, other) },
		func() { l.Post(other) },
		func() { l.NewTimer(other).Reset(0) },
		job.Schedule,
		job.Post,
	} {
		var armed atomic.Bool
		c := newLine(t, l, func() {
			if l.Assisted() && armed.Swap(false) {
				start()
			}
		})
		others.Add(1)
		for armed.Store(true); armed.Load(); {
			c.borrow(t)
		}
		others.Wait()
		c.stop(t)
	}
}

func TestInputArrivesWhateverTheAssistDoes(t *testing.T) {
	c := newLine(t, startLoop(t, Config{}), func() {})
	for _, burst := range []int{1, readsPerLook, 10 * readsPerLook} {
		for _, comesBack := range []bool{true, false} {
			c.borrow(t)
			c.exchange(burst, comesBack)
		}
	}
}

func TestSeveralAssistsWaitOnTheirOwnDescriptors(t *testing.T) {
	l := startLoop(t, Config{})
	lines := []*line{newLine(t, l, func() {}), newLine(t, l, func() {}), newLine(t, l, func() {})}
	polled := func(c *line) bool { return c.assist.directWatch.Load() == nil }
	for i := 0; slices.ContainsFunc(lines, polled); i++ {
		if i == 100*maxStreak {
			t.Fatal("the descriptors were never all watched directly at once")
		}
		lines[i%len(lines)].exchange(1, true)
	}
	// Assists that get in each other's way lose no input.
	var crowd sync.WaitGroup
	for _, c := range lines {
		crowd.Go(func() {
			for range 2000 {
				c.exchange(1, true)
			}
		})
	}
	crowd.Wait()
}

func TestStoppingALentWatchClosesItsDuplicate(t *testing.T) {
	c := newLine(t, startLoop(t, Config{}), func() {})
	c.borrow(t)
	c.stop(t)
	n, err := unix.Read(c.far, make([]byte, 1))
	if n != 0 || err != nil {
		t.Errorf("the peer read %d, %v; want the end of the stream", n, err)
	}
}

func TestTimersFireWhileTheLoopSleepsWithoutGnet(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	l, done := startLoop(t, Config{}), make(chan struct{})
	if eventsHoldDescriptors && l.poller.sleeper.fd < 0 {
		t.Fatal("gnet's epoll descriptor was not found")
	}
	left := 10 * sleepsPerYield
	var timer verbs.Timer
	timer = l.NewTimer(func() {
		l.Sent()
		if left == 0 {
			close(done)
			return
		}
		// The wake-up and the timer come in one batch.
		left--
		timer.Reset(0)
		l.poller.wake()
	})
	l.Post(func() { timer.Reset(0) })
	await(t, l, done)
}

func TestLoopGoesOnAfterAGuestHasPanicked(t *testing.T) {
	l := startLoop(t, Config{})
	var armed atomic.Bool
	c := newLine(t, l, func() {
		if l.Assisted() && armed.Swap(false) {
			panic("in a logger")
		}
	})
	c.borrow(t)
	armed.Store(true)
	for armed.Load() {
		func() {
			defer func() { _ = recover() }()
			c.exchange(1, true)
		}()
	}
	c.exchange(1, false)
	c.borrow(t)
}
