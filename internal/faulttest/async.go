package faulttest

import (
	"fmt"
	"io"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// A wrapper offers an asynchronous call if what it wraps does, or if it has a
// profile. Both forms of a call share one body.

// body carries out a call that can sleep. Unless async is set, it calls done at once.
type body[T any] func(async bool, done func(T, error))

// The times that a call into firmware takes.
const minSleep, maxSleep = 400 * time.Microsecond, 6 * time.Millisecond

func (s *Stack) sleepTime() time.Duration {
	return minSleep + time.Duration(s.random.Int64N(int64(maxSleep-minSleep)))
}

// offers reports whether the wrapper of inner should have the optional interface I.
func offers[I, T any](s *Stack, inner T) bool {
	_, ok := any(inner).(I)
	return (ok || s.provider.profile != nil) && !s.script().Synchronous
}

// now is the synchronous form of a call.
func now[T any](s *Stack, name string, call body[T]) (result T, err error) {
	if p := s.provider; p.profile != nil {
		_ = p.breach("%s sleeps in the driver, and was called on the loop", name)
		if clock, ok := p.Simulator().(interface{ Sleep(time.Duration) }); ok {
			clock.Sleep(s.sleepTime())
		} else {
			time.Sleep(s.sleepTime())
		}
	}
	call(false, func(value T, failure error) { result, err = value, failure })
	return result, err
}

// later is the asynchronous form. With a profile the call takes effect half-way
// through its time, so that its events can overtake its result.
func later[T any](s *Stack, call body[T], done func(T, error)) {
	if s.provider.profile != nil {
		half := s.sleepTime() / 2
		s.host.NewTimer(func() {
			call(true, func(value T, err error) { s.host.NewTimer(func() { done(value, err) }).Reset(half) })
		}).Reset(half)
		return
	}
	call(true, func(value T, err error) { s.host.Defer(func() { done(value, err) }) })
}

// procedure is a body without a result.
type procedure func(async bool, done func(error))

func (a procedure) body(async bool, done func(struct{}, error)) {
	a(async, func(err error) { done(struct{}{}, err) })
}

func (a procedure) now(s *Stack, name string) error {
	_, err := now(s, name, a.body)
	return err
}

func (a procedure) later(s *Stack, done func(error)) {
	later(s, a.body, func(_ struct{}, err error) { done(err) })
}

func closeInner(inner io.Closer, async bool, done func(error)) {
	if closer, ok := inner.(verbs.AsyncCloser); ok && async {
		closer.CloseAsync(done)
	} else {
		done(inner.Close())
	}
}

type asyncStack struct{ *Stack }

func (s asyncStack) DevicesAsync(done func([]verbs.DeviceInfo, error)) {
	later(s.Stack, s.listDevices, done)
}

type asyncDevice struct{ *device }

func (d asyncDevice) AllocPDAsync(done func(verbs.PD, error)) { later(d.stack, d.allocPD, done) }

func (d asyncDevice) CreateCQAsync(cfg verbs.CQConfig, done func(verbs.CQ, error)) {
	later(d.stack, d.createCQ(cfg), done)
}

type asyncPD struct{ *pd }

func (p asyncPD) CreateSRQAsync(cfg verbs.SRQConfig, done func(verbs.SRQ, error)) {
	later(p.device.stack, p.createSRQ(cfg), done)
}

func (p asyncPD) AllocWindowAsync(done func(verbs.Window, error)) {
	later(p.device.stack, p.allocWindow, done)
}

func (p asyncPD) CloseAsync(done func(error)) { procedure(p.close).later(p.device.stack, done) }

type asyncCQ struct{ *cq }

func (c asyncCQ) CloseAsync(done func(error)) {
	if p := c.device.stack.provider; p.profile != nil && len(c.qps) > 0 {
		_ = p.breach("a CQ was closed while a QP still used it")
	}
	c.armed = false
	procedure(c.close).later(c.device.stack, done)
}

type asyncSRQ struct{ *srq }

func (q asyncSRQ) CloseAsync(done func(error)) { procedure(q.close).later(q.stack, done) }

type asyncWindow struct{ *window }

func (w asyncWindow) CloseAsync(done func(error)) { procedure(w.close).later(w.stack, done) }

var errClosedMeanwhile = fmt.Errorf("the ID was closed: %w", syscall.ECANCELED)

// asyncID is the asynchronous part of an id.
type asyncID struct{ id *id }

func (a asyncID) CreateQPAsync(domain verbs.PD, cfg verbs.QPConfig, done func(verbs.QP, error)) {
	laterOn(a.id, a.id.createQP(domain, cfg), done)
}

func (a asyncID) ListenAsync(backlog int, done func(error)) {
	laterOn(a.id, a.id.listen(backlog).body, func(_ struct{}, err error) { done(err) })
}

// laterOn is later for a call that the ID's Close may overtake.
func laterOn[T any](i *id, call body[T], done func(T, error)) {
	i.calling = true
	later(i.stack, call, func(result T, err error) {
		if i.calling = false; i.closed {
			result, err = *new(T), errClosedMeanwhile
		}
		if done(result, err); i.afterCall != nil {
			i.afterCall()
		}
	})
}

// qpFailer is the asynchronous part of a qp.
type qpFailer struct{ qp *qp }

func (f qpFailer) FailAsync(done func(error)) {
	q := f.qp
	q.failing++
	procedure(q.fail).later(q.id.stack, func(err error) {
		q.failing--
		done(err)
	})
}

// unwrap returns the wrapper behind a value that its user holds, or nil.
func unwrap[W, T any](held T) *W {
	if w, ok := any(held).(interface{ wrapper() *W }); ok {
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
	if w, ok := inner.(withdrawer); ok && s.provider.profile == nil && s.script().PostedShared == nil {
		w.WithdrawReceives(n, take)
	}
}
