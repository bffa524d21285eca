package loop

import (
	"log/slog"
	"sync/atomic"
	"time"
)

// stallPeriod is how long a turn may take before it can be logged as a stall.
const stallPeriod = 250 * time.Millisecond

// watchdog looks at the loop from outside, so that it also catches a callback
// that never returns.
type watchdog struct {
	// edges counts the starts and ends of turns, so it is odd during one.
	edges atomic.Uint64
}

func (w *watchdog) enter() { w.edges.Add(1) }

func (w *watchdog) leave() { w.enter() }

// reset ends a turn that was abandoned.
func (w *watchdog) reset() { w.edges.Add(w.edges.Load() % 2) }

func (w *watchdog) start(logger *slog.Logger) (stop func()) {
	quit, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		ticker := time.NewTicker(stallPeriod)
		defer ticker.Stop()
		var seen, logged uint64
		for {
			select {
			case <-quit:
				return
			case <-ticker.C:
			}
			edges := w.edges.Load()
			if edges%2 == 1 && edges == seen && edges != logged {
				logged = edges
				logger.Warn("a callback is stalling the loop, or the process is short of CPU time; move blocking work to a goroutine", "for_at_least", stallPeriod)
			}
			seen = edges
		}
	}()
	return func() {
		close(quit)
		<-done
	}
}
