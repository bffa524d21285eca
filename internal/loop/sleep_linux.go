package loop

import (
	"reflect"

	"github.com/panjf2000/gnet/v2/pkg/netpoll"
	"golang.org/x/sys/unix"
)

// sleepsPerYield keeps the runtime from preempting the loop; see rescheduleEvery.
const sleepsPerYield = 128

// sleeper waits on gnet's epoll instance without gnet. Before each sleep gnet polls once
// more and calls runtime.Gosched, which wakes another thread. That is right after a
// callback has woken a goroutine, and a waste when it has only answered the peer.
// It is for the loop's own goroutine, and never a Guest's.
type sleeper struct {
	// fd is negative if gnet is to do all the sleeping.
	fd int
	// sent means that a turn since the last sleep has sent a message.
	sent   bool
	events [netpoll.InitPollEventsCap]unix.EpollEvent
}

func (s *sleeper) init(net *netpoll.Poller) {
	// gnet does not export the descriptor.
	if field := reflect.ValueOf(net).Elem().FieldByName("fd"); eventsHoldDescriptors && field.CanInt() {
		s.fd = int(field.Int())
	} else {
		s.fd = -1
	}
}

// sleepWhileSending serves descriptors for as long as each batch sends something and wakes
// no goroutine, and reports whether the loop goes on. The rest of gnet's own batch is not
// held up, because what is level-triggered comes again and any turn stands in for a wake-up.
func (p *poller) sleepWhileSending() bool {
	l, s := p.loop, &p.sleeper
	if s.fd < 0 || l.cfg.Spin > 0 {
		return true
	}
	for range sleepsPerYield {
		sent, yield := s.sent, l.yield.Load() && l.yield.Swap(false)
		if s.sent = false; !sent || yield || !l.asleep.Load() {
			break
		}
		// After an error, gnet's own call meets it too.
		n, _ := unix.EpollWait(s.fd, s.events[:], -1)
		for _, event := range s.events[:max(n, 0)] {
			if !p.handle(int(event.Fd), event.Events) {
				return false
			}
		}
	}
	return true
}
