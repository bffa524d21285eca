package rpc

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
)

const (
	// maxCompared is how many ready servers a call chooses among.
	maxCompared = 16
	// A server is suspect if its share of failures is so much above the best. One that fails
	// at once has no load, and would otherwise draw most calls.
	suspectMargin = allFailed / 5
	// maxShunned leaves a server that always fails a few of its turns, to recover by.
	maxShunned = allFailed - allFailed/32
	// maxConnectWait is how long a call without WaitForReady waits for a connection.
	maxConnectWait = 20 * time.Second
)

// candidate is a server that could take a call.
type candidate struct {
	cc       *clientConn
	load     int64
	failures int32
}

// pick returns the least loaded of the ready connections that have not been tried, or nil. The
// servers take turns to win a tie, and a suspect is chosen only in some of its own turns.
func (b *Balancer) pick(tried []*clientConn) *clientConn {
	all := b.current.Load().backends
	if len(all) == 1 {
		return all[0].untried(tried)
	}
	var room [maxCompared]candidate
	var compared []candidate
	for range all {
		turn := int(b.turn.Add(1) % uint64(len(all)))
		if all[turn].untried(tried) == nil {
			continue
		}
		compared = compare(room[:0], all, turn, tried)
		best := choose(compared)
		if best != nil {
			return best
		}
	}
	// Other calls may have taken the turns of the ready servers.
	compared = compare(room[:0], all, 0, tried)
	if len(compared) == 0 {
		return nil
	}
	return slices.MinFunc(compared, byFailures).cc
}

func (b *backend) untried(tried []*clientConn) *clientConn {
	cc := b.usable()
	if cc == nil || slices.Contains(tried, cc) {
		return nil
	}
	return cc
}

func compare(into []candidate, all []*backend, first int, tried []*clientConn) []candidate {
	for i := 0; i < len(all) && len(into) < maxCompared; i++ {
		each := all[(first+i)%len(all)]
		cc := each.untried(tried)
		if cc != nil {
			into = append(into, candidate{cc, each.load.Load(), each.failures.Load()})
		}
	}
	return into
}

func byFailures(a, b candidate) int { return int(a.failures - b.failures) }

// choose returns nil if the server whose turn it is, which comes first, is to miss it.
func choose(compared []candidate) *clientConn {
	if len(compared) == 0 {
		return nil
	}
	best, fewest := compared[0], slices.MinFunc(compared, byFailures).failures
	excess := best.failures - fewest
	if excess > suspectMargin && rand.Int32N(allFailed) < min(excess, maxShunned) {
		return nil
	}
	for _, other := range compared[1:] {
		if other.load < best.load && other.failures-fewest <= suspectMargin {
			best = other
		}
	}
	return best.cc
}

// await waits for a connection while the readiness is no worse than patience.
func (b *Balancer) await(ctx context.Context, tried []*clientConn, patience readiness) (*clientConn, error) {
	for _, each := range b.current.Load().backends {
		each.client.hurry()
	}
	var expired <-chan time.Time
	if patience == connecting {
		expired = time.After(maxConnectWait)
	}
	for late := false; ; {
		b.mu.Lock()
		changed := b.changed[patience].next()
		b.mu.Unlock()
		err := context.Cause(b.lifetime)
		if err != nil {
			return nil, err
		}
		cc := b.pick(tried)
		if cc != nil {
			return cc, nil
		}
		best := b.current.Load().best()
		switch {
		case ctx.Err() != nil:
			return nil, fmt.Errorf("%w while no server was ready: %w", ctx.Err(), explain(best.why, patience))
		case best.readiness > patience, late:
			return nil, fmt.Errorf("%w: %w", ErrNotReady, explain(best.why, patience))
		}
		select {
		case <-changed:
		case <-ctx.Done():
		case <-expired:
			late = true
		}
	}
}

// explain gives WaitReady the dialler's own error. A call gets its text alone, as from a
// client, unless the cause is TLS.
func explain(why error, patience readiness) error {
	if patience == retrying || errors.Is(why, conn.ErrTLS) {
		return why
	}
	return errors.New(why.Error())
}

// announce wakes the waiters whose wait is over, and no others.
func (b *Balancer) announce() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !slices.ContainsFunc(b.changed[:], event.awaited) {
		return
	}
	now, over := b.current.Load(), readinessLevels
	if b.lifetime.Err() == nil && !slices.ContainsFunc(now.backends, func(each *backend) bool { return each.usable() != nil }) {
		over = now.best().readiness
	}
	for patience := range over {
		if b.changed[patience].fire() {
			b.reactor.Yield()
		}
	}
}
