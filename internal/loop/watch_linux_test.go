package loop

import (
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// watchPipe watches a pipe that has one byte in it. Call it on the loop.
func watchPipe(t *testing.T, l *Loop, ready func(w verbs.Watch)) {
	t.Helper()
	r, w, err := os.Pipe()
	if err != nil {
		t.Error(err)
		return
	}
	t.Cleanup(func() { _, _ = r.Close(), w.Close() })
	var watch verbs.Watch
	drained := false
	watch, err = l.Watch(int(r.Fd()), verbs.Readable, func(verbs.Readiness) {
		if !drained {
			drained = true
			_, _ = r.Read(make([]byte, 1))
		}
		ready(watch)
	})
	if err == nil {
		_, err = w.Write([]byte{1})
	}
	if err != nil {
		t.Error(err)
	}
}

func TestFavouredWatchIsTriedUntilStoppedAndStarvesNoOther(t *testing.T) {
	// With one processor a loop does not spin.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	l, err := New(Config{Spin: time.Minute})
	if err != nil {
		t.Fatal(err)
	}
	calls, callsAtStop := 0, 0
	l.Post(func() {
		watchPipe(t, l, func(busiest verbs.Watch) {
			busiest.Favour()
			busiest.Favour()
			// The pipe was ready once, so the other calls were tries.
			calls++
			if calls == 100 {
				watchPipe(t, l, func(verbs.Watch) {
					busiest.Stop()
					callsAtStop = calls
					l.NewTimer(l.Stop).Reset(time.Millisecond)
				})
			}
		})
	})
	select {
	case <-l.Done():
	case <-time.After(30 * time.Second):
		t.Fatal("the busiest was not tried, or the other descriptor was not served")
	}
	if calls != callsAtStop {
		t.Errorf("%d calls came after Stop", calls-callsAtStop)
	}
}
