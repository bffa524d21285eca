package faulttest

import (
	"fmt"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// The times that a call into firmware takes.
const minSleep, maxSleep = 400 * time.Microsecond, 6 * time.Millisecond

// slowly makes a call that can sleep in a driver. With a profile it takes effect half-way
// through its time, so that its events can overtake its result.
func slowly[T any](s *Stack, call func(result func(T, error)), result func(T, error)) {
	blocks := s.script().Blocks
	if s.provider.profile == nil && !blocks {
		call(result)
		return
	}
	takes := minSleep + time.Duration(s.random.Int64N(int64(maxSleep-minSleep)))
	if blocks {
		s.block(takes)
		call(result)
		return
	}
	s.host.NewTimer(func() {
		call(func(value T, err error) { s.host.NewTimer(func() { result(value, err) }).Reset(takes / 2) })
	}).Reset(takes / 2)
}

func (s *Stack) block(d time.Duration) {
	clock, simulated := s.provider.Simulator().(interface{ Sleep(time.Duration) })
	if simulated {
		clock.Sleep(d)
	} else {
		time.Sleep(d)
	}
}

// procedure is a call without a value.
type procedure func(result func(error))

func (p procedure) call(result func(struct{}, error)) {
	p(func(err error) { result(struct{}{}, err) })
}

func (s *Stack) slowly(p procedure, result func(error)) {
	slowly(s, p.call, func(_ struct{}, err error) { result(err) })
}

var errClosedMeanwhile = fmt.Errorf("the ID was closed: %w", syscall.ECANCELED)

// slowlyOn is slowly for a call that the ID's Close may overtake.
func slowlyOn[T any](i *id, call func(result func(T, error)), result func(T, error)) {
	i.calling = true
	slowly(i.stack, call, func(value T, err error) {
		i.calling = false
		if i.closed {
			value, err = *new(T), errClosedMeanwhile
		}
		result(value, err)
		if i.afterCall != nil {
			i.afterCall()
		}
	})
}

// unwrap returns the wrapper behind a value that its user holds, or nil.
func unwrap[W, T any](held T) *W {
	w, ok := any(held).(interface{ wrapper() *W })
	if ok {
		return w.wrapper()
	}
	return nil
}

// withdrawer is device.Withdrawer.
type withdrawer interface {
	WithdrawReceives(n int, take func(id uint64) bool)
}

// withdraw passes the call on, unless an adapter could not or a script is counting.
func (s *Stack) withdraw(inner verbs.ReceiveQueue, n int, take func(id uint64) bool) {
	w, ok := inner.(withdrawer)
	if ok && s.provider.profile == nil && s.script().PostedShared == nil {
		w.WithdrawReceives(n, take)
	}
}
