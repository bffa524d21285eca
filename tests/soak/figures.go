//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"time"
)

// settling lets idle buffers, and the sockets of dead connections, be let go.
const settling = 3 * time.Second

const heading = " elapsed  kills  connections    echoes  heap KiB  RSS KiB  pool KiB  QPs  descriptors  goroutines"

// figures are those of the clients' process, with all connected and at rest.
type figures struct {
	opens, echoes                int64
	heap, resident, pool         int
	qps, descriptors, goroutines int
}

func measure(ctx context.Context, cs *clients) (f figures, err error) {
	cs.resting.Store(true)
	defer cs.resting.Store(false)
	if err := sleep(ctx, settling); err != nil {
		return f, err
	}
	for deadline := time.Now().Add(patience); int(cs.proven.Load()) < len(cs.all) || cs.awaited.Load() > 0; {
		if time.Now().After(deadline) {
			return f, fmt.Errorf("after %v, %d of %d clients are back and %d echoes are missing",
				patience, cs.proven.Load(), len(cs.all), cs.awaited.Load())
		}
		if err := sleep(ctx, turnPeriod); err != nil {
			return f, err
		}
	}
	if err := sleep(ctx, settling); err != nil {
		return f, err
	}

	debug.FreeOSMemory()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	usage, usageErr := cs.reactor.Usage(ctx)
	descriptors, descriptorsErr := os.ReadDir("/proc/self/fd")
	pages, pagesErr := residentPages()
	f = figures{
		opens: cs.opens.Load(), echoes: cs.echoes.Load(), heap: int(memory.HeapAlloc), resident: pages * os.Getpagesize(),
		descriptors: len(descriptors), goroutines: runtime.NumGoroutine(),
	}
	for _, u := range usage {
		f.qps, f.pool = f.qps+u.QPs, f.pool+u.Pool.Buffers*u.Pool.BufferSize
	}
	return f, errors.Join(usageErr, descriptorsErr, pagesErr)
}

func residentPages() (resident int, err error) {
	text, err := os.ReadFile("/proc/self/statm")
	if err == nil {
		_, err = fmt.Sscan(string(text), new(int), &resident)
	}
	return resident, err
}

func (f figures) row(elapsed time.Duration, kills int) string {
	return fmt.Sprintf("%8v %6d %12d %9d %9d %8d %9d %4d %12d %11d", elapsed.Round(time.Second), kills,
		f.opens, f.echoes, f.heap>>10, f.resident>>10, f.pool>>10, f.qps, f.descriptors, f.goroutines)
}

// growthSince allows memory a margin, since caches and the pool follow the
// busiest moment so far. The counts must not grow at all.
func (f figures) growthSince(warm figures) error {
	var errs []error
	check := func(what string, before, after, margin int) {
		if after > before+margin {
			errs = append(errs, fmt.Errorf("%s grew from %d to %d", what, before, after))
		}
	}
	check("bytes of heap", warm.heap, f.heap, warm.heap/10+1<<20)
	check("resident bytes", warm.resident, f.resident, warm.resident/4+4<<20)
	check("bytes of pool", warm.pool, f.pool, warm.pool/4+1<<20)
	check("QPs", warm.qps, f.qps, 0)
	check("descriptors", warm.descriptors, f.descriptors, 0)
	check("goroutines", warm.goroutines, f.goroutines, 0)
	return errors.Join(errs...)
}
