package loop

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	gneterrors "github.com/panjf2000/gnet/v2/pkg/errors"
	"github.com/panjf2000/gnet/v2/pkg/netpoll"
	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// poller runs a loop on gnet's epoll wrapper.
type poller struct {
	loop *Loop
	net  *netpoll.Poller
	// slots is indexed by descriptor and never shrinks: with the poll_opt tag the
	// kernel holds pointers to its entries.
	slots []*slot

	// wakeFD is edge-triggered, which saves reading it. spinFD is kept readable during
	// a spin, so that the poller never sleeps.
	wakeFD, timerFD, spinFD int
	sleeper                 sleeper

	// beginFunc is begin, bound once so that spinning allocates nothing.
	beginFunc    func()
	inTurn       bool
	active       bool
	firstSpinner int
	watchdog     watchdog
	stopWatchdog func()
	// These count from the epoch.
	lastActive, rescheduled, noYieldUntil time.Duration

	// busiest is the watch that last had input. It gets one more speculative read for
	// each time in a row, so descriptors that take turns are not delayed by guesses.
	busiest       *watch
	tries         int
	gotInput      bool
	directWatches map[*directWatch]struct{}
}

type slot struct {
	netpoll.PollAttachment
	watch *watch
}

func openPoller(l *Loop) (*poller, error) {
	net, err := netpoll.OpenPoller()
	if err != nil {
		return nil, fmt.Errorf("open the poller: %w", err)
	}
	p := &poller{loop: l, net: net, directWatches: map[*directWatch]struct{}{}}
	p.beginFunc = p.begin
	p.sleeper.init(net)
	var errs [3]error
	p.wakeFD, errs[0] = unix.Eventfd(0, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC)
	p.spinFD, errs[1] = unix.Eventfd(0, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC)
	p.timerFD, errs[2] = unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	err = errors.Join(errs[:]...)
	if err == nil {
		err = errors.Join(
			net.AddRead(&p.slot(p.wakeFD).PollAttachment, true),
			net.AddRead(&p.slot(p.timerFD).PollAttachment, false),
			net.AddRead(&p.slot(p.spinFD).PollAttachment, false),
		)
	}
	if err != nil {
		p.close()
		return nil, fmt.Errorf("open the poller: %w", err)
	}
	return p, nil
}

func (p *poller) run() {
	err := p.poll()
	if !errors.Is(err, gneterrors.ErrEngineShutdown) {
		// epoll_wait fails only if someone closed the loop's own descriptor.
		panic(fmt.Errorf("rdmareactor: the poller failed: %w", err))
	}
}

func (p *poller) close() {
	for n := range p.directWatches {
		n.close()
	}
	for _, fd := range []int{p.wakeFD, p.spinFD, p.timerFD} {
		if fd >= 0 {
			_ = unix.Close(fd)
		}
	}
	_ = p.net.Close()
}

func (p *poller) slot(fd int) *slot {
	if fd >= len(p.slots) {
		p.slots = append(p.slots, make([]*slot, fd+1-len(p.slots))...)
	}
	if p.slots[fd] == nil {
		p.slots[fd] = &slot{PollAttachment: netpoll.PollAttachment{FD: fd, Callback: p.dispatch}}
	}
	return p.slots[fd]
}

func (p *poller) dispatch(fd int, events netpoll.IOEvent, _ netpoll.IOFlags) error {
	if p.handle(fd, events) && p.sleepWhileBusy() {
		return nil
	}
	return gneterrors.ErrEngineShutdown
}

// handle serves one descriptor, and reports whether the loop goes on. If not, it stays held.
func (p *poller) handle(fd int, events netpoll.IOEvent) (running bool) {
	p.loop.held.Lock()
	if fd == p.spinFD {
		return p.release(p.spin())
	}
	p.begin()
	p.serveDescriptor(fd, events)
	return p.release(p.end())
}

func (p *poller) serveDescriptor(fd int, events netpoll.IOEvent) {
	w := p.slots[fd].watch
	if fd == p.timerFD {
		drain(fd)
		p.loop.fireTimers()
	} else if w != nil {
		w.deliver(events)
	}
}

// release lets go of a loop that goes on, and passes that on.
func (p *poller) release(running bool) bool {
	l := p.loop
	if running {
		p.sleeper.sent, l.sent = p.sleeper.sent || l.sent, false
		l.held.Unlock()
	}
	return running
}

var eventfdOne = binary.NativeEndian.AppendUint64(nil, 1)

// The calls below cannot fail on descriptors that the poller owns.

func (p *poller) wake() { _, _ = unix.Write(p.wakeFD, eventfdOne) }

func (p *poller) keepAwake(awake bool) {
	if awake {
		_, _ = unix.Write(p.spinFD, eventfdOne)
		return
	}
	drain(p.spinFD)
}

func drain(fd int) {
	var count [8]byte
	_, _ = unix.Read(fd, count[:])
}

func (p *poller) setTimer(d time.Duration) {
	// Zero would disarm the timer.
	spec := unix.ItimerSpec{Value: unix.NsecToTimespec(int64(max(d, 1)))}
	_ = unix.TimerfdSettime(p.timerFD, 0, &spec, nil)
}

// Watch implements [verbs.Host].
func (l *Loop) Watch(fd int, want verbs.Readiness, ready func(verbs.Readiness)) (verbs.Watch, error) {
	if l.poller == nil {
		return nil, fmt.Errorf("a simulated loop has no descriptors: %w", errors.ErrUnsupported)
	}
	w := &watch{poller: l.poller, slot: l.poller.slot(fd), ready: ready}
	err := w.Want(want)
	if err != nil {
		return nil, err
	}
	w.slot.watch = w
	return w, nil
}
