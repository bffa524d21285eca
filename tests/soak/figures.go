//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"time"
)

// settling lets idle buffers and rings, and the sockets of dead connections, be let go.
const settling = 12 * time.Second

const heading = " elapsed  kills  drains  cuts  squeezes  connections  resumes    echoes  exchanges  heap KiB  RSS KiB  pool KiB   QPs  mappings  descriptors  goroutines"

// figures are those of the survivor, with its clients of messages and its lasting clients
// connected and at rest. It has both ends of the latter.
type figures struct {
	opens, resumes, echoes, exchanges      int64
	heap, resident, pool                   int
	qps, mappings, descriptors, goroutines int
}

func (n *node) comeToRest(ctx context.Context) error {
	cs := n.clients
	for deadline := time.Now().Add(patience); ; {
		err := sleep(ctx, settling/4)
		if err != nil {
			return err
		}
		back, missing, left := int(cs.proven.Load()), cs.awaited.Load(), n.accepted.Load()+n.working.Load()
		if back == len(cs.all) && missing == 0 && left == 0 {
			return sleep(ctx, settling)
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("after %v, %d of %d clients are back, %d echoes are missing and %d connections have not ended",
				patience, back, len(cs.all), missing, left)
		}
	}
}

func measure(ctx context.Context, n *node) (f figures, err error) {
	n.resting.Store(true)
	defer n.resting.Store(false)
	err = n.comeToRest(ctx)
	if err != nil {
		return f, err
	}

	// The second collection empties each sync.Pool.
	runtime.GC()
	debug.FreeOSMemory()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	descriptors, descriptorsErr := os.ReadDir("/proc/self/fd")
	mappings, mappingsErr := os.ReadFile("/proc/self/maps")
	pages, pagesErr := residentPages()
	f = figures{
		opens: n.clients.opens.Load(), resumes: n.resumes.Load(), echoes: n.clients.echoes.Load(),
		heap: int(memory.HeapAlloc), resident: pages * os.Getpagesize(),
		mappings: bytes.Count(mappings, []byte("\n")), descriptors: len(descriptors), goroutines: runtime.NumGoroutine(),
	}
	f.exchanges = n.exchanges.total()
	// A dial that met a cut may have fallen back.
	f.descriptors -= n.clients.paired()
	for _, r := range n.reactors() {
		usage, usageErr := r.Usage(ctx)
		for _, u := range usage {
			f.qps, f.pool = f.qps+u.QPs, f.pool+u.Pool.Buffers*u.Pool.BufferSize
		}
		err = errors.Join(err, usageErr)
	}
	return f, errors.Join(err, descriptorsErr, mappingsErr, pagesErr)
}

func residentPages() (resident int, err error) {
	text, err := os.ReadFile("/proc/self/statm")
	if err == nil {
		_, err = fmt.Sscan(string(text), new(int), &resident)
	}
	return resident, err
}

func (f figures) row(elapsed time.Duration, p *peer) string {
	return fmt.Sprintf("%8v %6d %7d %5d %9d %12d %8d %9d %10d %9d %8d %9d %5d %9d %12d %11d", elapsed.Round(time.Second), p.kills, p.drains, p.cuts, p.squeezes,
		f.opens, f.resumes, f.echoes, f.exchanges, f.heap>>10, f.resident>>10, f.pool>>10, f.qps, f.mappings, f.descriptors, f.goroutines)
}

// growthSince allows memory and its mappings a margin, since caches, threads and the pool
// follow the busiest moment so far. The other counts must not grow at all.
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
	check("mappings", warm.mappings, f.mappings, warm.mappings/5)
	check("descriptors", warm.descriptors, f.descriptors, 0)
	check("goroutines", warm.goroutines, f.goroutines, 0)
	return errors.Join(errs...)
}
