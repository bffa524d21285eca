package suite

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// patience bounds every wait. It allows for an emulated machine.
	patience = 20 * time.Second
	// quietSpell is how long a case watches for something that must not happen.
	quietSpell = 25 * time.Millisecond
)

// node is one loop with its stack. It is the stack's Sink.
type node struct {
	w      *world
	name   string
	loop   *loop.Loop
	stack  verbs.Stack
	device verbs.Device
	pd     verbs.PD
	// owned belongs to the test's goroutine, and what follows it to the loop.
	owned [stages][]*resource

	calling      bool
	events       []verbs.Event
	deviceEvents []verbs.DeviceEvent
	gone         map[verbs.ID]bool
	recheck      verbs.Timer

	mu         sync.Mutex
	complaints []string
}

func (w *world) open(name string) *node {
	w.Helper()
	var cfg loop.Config
	simulated, ok := w.Provider.(loop.Simulated)
	if ok {
		cfg.Simulator = simulated.Simulator()
	}
	l, err := loop.New(cfg)
	w.require(err == nil, "starting a loop: %v", err)
	n := &node{w: w, name: name, loop: l, gone: map[verbs.ID]bool{}}
	w.Cleanup(n.stop)
	w.Cleanup(n.closeAll)
	n.stack = get(n, "Open", func() (verbs.Stack, error) { return w.Provider.Open(l, n) })
	n.own(stageStack, "Stack.Close", func(done func(error)) { n.stack.Close(n.done("Stack.Close", done)) })

	// The ID stays open because a device may go away with its last one.
	probe := n.newID(verbs.Reliable)
	probe.resolveAddr(w.Addr, netip.AddrPortFrom(w.Addr, 9))
	n.device = probe.path().Device
	w.require(n.device != nil, "a resolved ID has no device")
	n.pd = n.allocPD()
	return n
}

func (n *node) stop() {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	n.loop.Post(n.loop.Stop)
	if n.loop.Await(ctx, n.loop.Done()) != nil {
		n.w.Errorf("%s: the provider keeps the loop busy after Stack.Close", n.name)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, complaint := range n.complaints {
		n.w.Errorf("%s: %s", n.name, complaint)
	}
}

// complain fails the case from the loop, which may outlive a failed test.
func (n *node) complain(format string, args ...any) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.complaints = append(n.complaints, fmt.Sprintf(format, args...))
}

// calledBack notes that the provider has called us.
func (n *node) calledBack(what string) {
	if n.calling {
		n.complain("%s ran inside a call on the provider", what)
	}
	n.wake()
}

func (n *node) wake() {
	if n.recheck != nil {
		n.recheck.Reset(0)
	}
}

// once returns the check that a done callback makes of itself.
func (n *node) once(what string) func() {
	ran := false
	return func() {
		n.calledBack("the callback of " + what)
		if ran {
			n.complain("the callback of %s ran twice", what)
		}
		ran = true
	}
}

func (n *node) done(what string, then func(error)) func() {
	check := n.once(what)
	return func() {
		check()
		then(nil)
	}
}

func (n *node) CMEvent(e verbs.Event) {
	n.calledBack(e.Kind.String())
	if n.gone[e.ID] || n.gone[e.Listener] {
		n.complain("%v came for an ID after its Close or Detach", e.Kind)
	}
	n.events = append(n.events, e)
}

func (n *node) DeviceEvent(e verbs.DeviceEvent) {
	n.calledBack(e.Kind.String())
	if e.Device == nil {
		n.complain("the event %q names no device", e.Kind)
	}
	n.deviceEvents = append(n.deviceEvents, e)
}

func (n *node) countDeviceEvents(want verbs.DeviceEvent) (count int) {
	want.Device = n.device
	for _, e := range n.deviceEvents {
		if e == want {
			count++
		}
	}
	return count
}

// takeEvent removes the oldest event that matches.
func (n *node) takeEvent(match func(verbs.Event) bool) (e verbs.Event, found bool) {
	i := slices.IndexFunc(n.events, match)
	if i < 0 {
		return e, false
	}
	e = n.events[i]
	n.events = slices.Delete(n.events, i, i+1)
	return e, true
}

// try runs fn on the loop and returns its error.
func (n *node) try(fn func() error) error {
	n.w.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	type outcome struct{ err error }
	result, err := loop.Call(ctx, n.loop, func() (outcome, error) {
		n.calling = true
		defer func() { n.calling = false }()
		return outcome{fn()}, nil
	})
	n.w.require(err == nil, "%s: the loop does not answer: %v", n.name, err)
	return result.err
}

func (n *node) must(what string, fn func() error) {
	n.w.Helper()
	err := n.try(fn)
	n.w.require(err == nil, "%s: %s: %v", n.name, what, err)
}

func (n *node) do(fn func()) {
	n.w.Helper()
	_ = n.try(func() error {
		fn()
		return nil
	})
}

func attempt[T any](n *node, fn func() (T, error)) (v T, err error) {
	n.w.Helper()
	err = n.try(func() (err error) {
		v, err = fn()
		return err
	})
	return v, err
}

func get[T any](n *node, what string, fn func() (T, error)) (v T) {
	n.w.Helper()
	n.must(what, func() (err error) {
		v, err = fn()
		return err
	})
	return v
}

// tryResult makes a call that may give its result at once or later, and waits for that.
func tryResult[T any](n *node, what string, call func(result func(T, error))) (v T, err error) {
	n.w.Helper()
	results := 0
	n.do(func() {
		call(func(value T, failure error) {
			results++
			if results > 1 {
				n.complain("%s gave two results", what)
			}
			v, err = value, failure
			n.wake()
		})
	})
	n.await("the result of "+what, func() bool { return results > 0 })
	return v, err
}

func getResult[T any](n *node, what string, call func(result func(T, error))) T {
	n.w.Helper()
	v, err := tryResult(n, what, call)
	n.w.require(err == nil, "%s: %s: %v", n.name, what, err)
	return v
}

// tryCall is tryResult for a call that has no value.
func (n *node) tryCall(what string, call func(result func(error))) error {
	n.w.Helper()
	_, err := tryResult(n, what, func(result func(struct{}, error)) {
		call(func(err error) { result(struct{}{}, err) })
	})
	return err
}

func (n *node) mustCall(what string, call func(result func(error))) {
	n.w.Helper()
	err := n.tryCall(what, call)
	n.w.require(err == nil, "%s: %s: %v", n.name, what, err)
}

func read[T any](n *node, fn func() T) (v T) {
	n.w.Helper()
	n.do(func() { v = fn() })
	return v
}

// within reports whether cond comes true in time. It runs cond on the loop at
// every callback, and also on a timer because polling a CQ or a QP has none.
func (n *node) within(limit time.Duration, cond func() bool) bool {
	n.w.Helper()
	met, finished := false, make(chan struct{})
	n.loop.Post(func() {
		start := n.loop.Now()
		var timer verbs.Timer
		check := func() {
			n.calling = true
			met = cond()
			n.calling = false
			waited := n.loop.Now().Sub(start)
			if !met && waited < limit {
				timer.Reset(100*time.Microsecond + waited/4)
				return
			}
			timer.Stop()
			n.recheck = nil
			close(finished)
		}
		timer = n.loop.NewTimer(check)
		n.recheck = timer
		check()
	})
	ctx, cancel := context.WithTimeout(context.Background(), 2*patience)
	defer cancel()
	n.w.require(n.loop.Await(ctx, finished) == nil, "%s: the loop does not answer", n.name)
	return met
}

func (n *node) await(what string, cond func() bool) {
	n.w.Helper()
	if !n.within(patience, cond) {
		n.w.Fatalf("%s: gave up waiting for %s; events not taken: %v", n.name, what, n.w.untakenEvents())
	}
}

// untakenEvents often names the cause of a wait in vain, which may be at the other end.
func (w *world) untakenEvents() (events []string) {
	for _, n := range []*node{w.client, w.server} {
		if n == nil {
			continue
		}
		n.do(func() {
			for _, event := range n.events {
				events = append(events, fmt.Sprintf("%s: %v", n.name, event.Err()))
			}
		})
	}
	return events
}

func (n *node) never(what string, cond func() bool) {
	n.w.Helper()
	n.w.require(!n.within(quietSpell, cond), "%s: unexpected %s", n.name, what)
}

// pause lets whatever is under way arrive, where nothing reports that it has.
func (n *node) pause() { n.within(quietSpell, func() bool { return false }) }
