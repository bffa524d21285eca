package loop

import (
	"reflect"
	"runtime"

	"github.com/panjf2000/gnet/v2/pkg/netpoll"
	"golang.org/x/sys/unix"
)

// sleepsPerYield keeps the runtime from preempting the loop; see rescheduleEvery.
const sleepsPerYield = 128

// sleeper waits on gnet's epoll instance without gnet. Before each sleep gnet polls once
// more and calls runtime.Gosched, which wakes another thread. That is a waste after a
// callback has only answered the peer. After one has woken a goroutine, the yield is
// better made while the loop still counts as awake.
// It is for the loop's own goroutine, and never an Assist's.
type sleeper struct {
	// fd is negative if gnet is to do all the sleeping.
	fd int
	// sent means that a turn since the last sleep has sent a message.
	sent   bool
	events [netpoll.InitPollEventsCap]unix.EpollEvent
}

func (s *sleeper) init(net *netpoll.Poller) {
	// gnet does not export the descriptor.
	field := reflect.ValueOf(net).Elem().FieldByName("fd")
	if eventsHoldDescriptors && field.CanInt() {
		s.fd = int(field.Int())
	} else {
		s.fd = -1
	}
}

// sleepWhileBusy serves descriptors for as long as each batch sends something or wakes
// a goroutine, and reports whether the loop goes on. The rest of gnet's own batch is not
// held up, because what is level-triggered comes again and any turn stands in for a wake-up.
func (p *poller) sleepWhileBusy() bool {
	l, s := p.loop, &p.sleeper
	if s.fd < 0 || l.cfg.Spin > 0 {
		return true
	}
	for range sleepsPerYield {
		sent, yield := s.sent, l.yield.Load() && l.yield.Swap(false)
		if yield && l.asleep.CompareAndSwap(true, false) {
			// What the woken goroutines post meanwhile needs no system call.
			runtime.Gosched()
			if !p.handle(p.wakeFD, 0) {
				return false
			}
			sent, yield = true, l.yield.Load()
		}
		s.sent = false
		if !sent || yield || !l.asleep.Load() {
			break
		}
		// After an error, gnet's own call meets it too.
		n, _ := unix.EpollWait(s.fd, s.events[:], -1)
		if n > 0 && !p.handleAll(s.events[:n]) {
			return false
		}
	}
	return true
}

// handleAll is handle for a batch, which shares one turn. So the goroutines that it wakes
// are woken together.
func (p *poller) handleAll(events []unix.EpollEvent) (running bool) {
	p.loop.held.Lock()
	p.begin()
	for _, event := range events {
		p.serveDescriptor(int(event.Fd), event.Events)
	}
	return p.release(p.end())
}
