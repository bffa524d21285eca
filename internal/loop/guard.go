package loop

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
)

// ErrPanic is wrapped by the error of application code that panicked or called
// runtime.Goexit.
var ErrPanic = errors.New("a callback panicked")

var errGoexit = fmt.Errorf("%w: it called runtime.Goexit, as t.Fatal does", ErrPanic)

// Guard runs application code on the loop. If fn panics or calls runtime.Goexit,
// Guard logs that with what, such as "a callback", and attrs, and gives failed
// an error that wraps ErrPanic. failed may be nil.
//
// After a panic Guard returns. After Goexit it cannot, so its callers run only
// their deferred calls, and the loop continues on a new goroutine. An interrupted
// [Job] is scheduled again; a task or a timer is not. Of nested Guards only the
// innermost reports a failure.
func (l *Loop) Guard(what string, fn func(), failed func(error), attrs ...slog.Attr) {
	returned := false
	defer func() {
		if !returned {
			l.Recovered(what, recover(), failed, attrs...)
		}
	}()
	fn()
	returned = true
}

// Recovered is the deferred half of Guard, for a function that has not returned. The value
// is that of recover.
func (l *Loop) Recovered(what string, value any, failed func(error), attrs ...slog.Attr) {
	if value == nil {
		if l.exitReported {
			return
		}
		l.exitReported = true
	}
	l.report(what, value, failed, attrs)
}

// GuardOffLoop is Guard for any other goroutine, which runtime.Goexit still ends.
func (l *Loop) GuardOffLoop(what string, fn func(), failed func(error), attrs ...slog.Attr) {
	returned := false
	defer func() {
		if !returned {
			l.report(what, recover(), failed, attrs)
		}
	}()
	fn()
	returned = true
}

// Isolate is Guard for a caller that cannot be abandoned half-way: it returns
// even after runtime.Goexit, because it waits while another goroutine runs fn.
// That costs microseconds, so it is for rare calls. It may be called anywhere.
func (l *Loop) Isolate(what string, fn func()) (err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		l.GuardOffLoop(what, fn, func(failure error) { err = failure })
	}()
	<-done
	return err
}

// report takes the value of a panic, which is nil for runtime.Goexit.
func (l *Loop) report(what string, value any, failed func(error), attrs []slog.Attr) {
	all := append([]slog.Attr(nil), attrs...)
	message, err := what+" called runtime.Goexit", errGoexit
	if value != nil {
		message, err = what+" panicked", fmt.Errorf("%w: %v", ErrPanic, value)
		all = append(all, slog.Any("panic", value))
	}
	l.logger.LogAttrs(context.Background(), slog.LevelError, message, append(all, slog.String("stack", string(debug.Stack())))...)
	if failed != nil {
		failed(err)
	}
}

// resume repairs the loop's own state after runtime.Goexit.
func (l *Loop) resume() {
	l.exitReported, l.inner = false, nil
	j := l.running
	if j != nil {
		l.running = nil
		j.Schedule()
	}
}
