package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/callmetrics"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const (
	// maxCompared is how many ready servers a call chooses among.
	maxCompared = 16
	// maxConnectWait is how long a call without WaitForReady waits for a connection.
	maxConnectWait = 20 * time.Second
	// No event marks a failed attempt to connect or the end of a break, so a call that
	// waits looks again at intervals that double between these.
	firstLook, lastLook = 2 * time.Millisecond, 250 * time.Millisecond
)

// BalancerConfig describes a balancer. The zero value of every field is a good default.
type BalancerConfig struct {
	// Client describes the client of each server. Its Conn.Resolver looks up the names.
	Client ClientConfig
	// Refresh is how often the names are looked up, and a server that has refused us for
	// good is tried again. Zero means 30 s.
	Refresh time.Duration
}

// Balancer is a client of several servers. It sends each call to the ready server that
// has the fewest of its calls unfinished. It repeats a call on another only if that call
// cannot have run. Its methods may be called from any goroutine, but those that take a
// context wait, and so not in a callback.
type Balancer struct {
	reactor *reactor.Reactor
	cfg     BalancerConfig
	metrics *callmetrics.Recorder
	// lifetime ends with Close or the reactor, which its cause tells.
	lifetime context.Context
	end      context.CancelCauseFunc
	done     chan struct{}
	// current is what calls choose from. It is replaced, never modified.
	current atomic.Pointer[[]*backend]
	servers servers

	// mu guards changed alone, which clients fire under their own locks.
	mu      sync.Mutex
	changed event
}

// NewBalancer starts to connect to addrs, a list such as "A:PORT,B:PORT" in which a name
// stands for all its addresses. It does not wait, and may be called anywhere.
func NewBalancer(r *reactor.Reactor, addrs string, cfg BalancerConfig) (*Balancer, error) {
	targets, clean, err := address.ParseRemotes(addrs)
	if err == nil {
		err = cfg.Client.resolve()
	}
	if cfg.Refresh = cmp.Or(cfg.Refresh, 30*time.Second); cfg.Refresh < 0 {
		err = invalid("Refresh is %v; use a positive time, or 0 for the default", cfg.Refresh)
	}
	if err != nil {
		return nil, fmt.Errorf("dial %s: %w", addrs, err)
	}
	b := &Balancer{reactor: r, cfg: cfg, metrics: cfg.Client.recorder(hostOf(r), clean), done: make(chan struct{})}
	b.lifetime, b.end = context.WithCancelCause(context.Background())
	b.servers.start(b, targets)
	return b, nil
}

// Update replaces the list. A server that is no longer on it gets no more calls, and
// finishes those that it has.
func (b *Balancer) Update(addrs string) error {
	targets, _, err := address.ParseRemotes(addrs)
	if err == nil {
		b.servers.replace(targets)
	}
	return cmp.Or(err, context.Cause(b.lifetime))
}

// Ready returns the addresses of the servers that would be sent calls now.
func (b *Balancer) Ready() (addrs []string) {
	for _, each := range *b.current.Load() {
		if each.usable() != nil {
			addrs = append(addrs, each.client.addr)
		}
	}
	return addrs
}

// WaitReady waits until a server is ready or ctx ends. It fails at once if the balancer
// has ended, or if every name is unknown and every server has refused it for good or
// failed its TLS handshake.
func (b *Balancer) WaitReady(ctx context.Context) error {
	_, err := b.await(ctx, nil, retrying)
	return err
}

// Close closes the client of every server. It does not wait.
func (b *Balancer) Close() error {
	b.end(conn.ErrClosed)
	b.servers.close(conn.ErrClosed)
	return nil
}

// Done is closed when the balancer has ended and its connections are gone.
func (b *Balancer) Done() <-chan struct{} { return b.done }

// Call is Do of a method and a body.
func (b *Balancer) Call(ctx context.Context, method string, body []byte) ([]byte, error) {
	reply, err := balance(ctx, b, Call{Method: method, Body: body}, func(c *Client, ctx context.Context, call Call) (Reply, error) {
		return c.do(ctx, &call, nil, true)
	})
	return reply.Body, err
}

// Do is [Client.Do] on one of the servers. While none is ready but one is connecting
// and has not yet failed, a call waits for up to 20 s even without WaitForReady.
func (b *Balancer) Do(ctx context.Context, call Call) (Reply, error) {
	return balance(ctx, b, call, (*Client).Do)
}

// Open is [Client.Open] on one of the servers, which are chosen as by Do. A stream is
// not repeated once Open has returned.
func (b *Balancer) Open(ctx context.Context, call Call) (*ClientStream, error) {
	return balance(ctx, b, call, (*Client).Open)
}

// balance tries each connection at most once.
func balance[T any](ctx context.Context, b *Balancer, call Call, try func(*Client, context.Context, Call) (T, error)) (result T, err error) {
	patience := connecting
	if call.WaitForReady {
		patience, call.WaitForReady = failed, false
	}
	var (
		tried   []*link
		refusal error
	)
	for {
		l := b.pick(tried)
		if l == nil && refusal != nil {
			return result, refusal
		}
		if l == nil {
			timing := b.metrics.Start()
			if l, err = b.await(ctx, tried, patience); err != nil {
				recordCalled(timing, call.Method, err)
				return result, &CallError{Method: call.Method, Err: err}
			}
		}
		if result, err = try(l.client, ctx, call); err == nil {
			return result, nil
		}
		switch failure, _ := errors.AsType[*CallError](err); {
		case failure.MayHaveRun:
			return result, err
		case errors.Is(err, ErrOverloaded), errors.Is(err, errors.ErrUnsupported):
			refusal = err
		case !errors.Is(err, ErrNotReady) && !errors.Is(err, net.ErrClosed):
			return result, err
		}
		tried = append(tried, l)
	}
}

// pick returns the least loaded of the ready links that have not been tried, or nil.
func (b *Balancer) pick(tried []*link) (best *link) {
	all, start := *b.current.Load(), 0
	if len(all) > 1 {
		start = rand.IntN(len(all))
	}
	var least int64
	for i, compared := 0, 0; i < len(all) && compared < maxCompared; i++ {
		each := all[(start+i)%len(all)]
		l := each.usable()
		if l == nil || slices.Contains(tried, l) {
			continue
		}
		if load := each.load.Load(); best == nil || load < least {
			best, least = l, load
		}
		if compared++; least == 0 {
			break
		}
	}
	return best
}

// await waits for a link while the outlook is no worse than patience.
func (b *Balancer) await(ctx context.Context, tried []*link, patience outlook) (*link, error) {
	began, look := time.Now(), time.NewTimer(firstLook)
	defer look.Stop()
	for interval := firstLook; ; interval = min(2*interval, lastLook) {
		b.mu.Lock()
		changed := b.changed.next()
		b.mu.Unlock()
		if err := context.Cause(b.lifetime); err != nil {
			return nil, err
		}
		if l := b.pick(tried); l != nil {
			return l, nil
		}
		switch outlook, why := b.servers.outlook(); {
		case ctx.Err() != nil:
			return nil, fmt.Errorf("%w while no server was ready: %w", ctx.Err(), why)
		case outlook > patience, patience == connecting && time.Since(began) > maxConnectWait:
			return nil, fmt.Errorf("%w: %w", ErrNotReady, why)
		}
		look.Reset(interval)
		select {
		case <-changed:
		case <-look.C:
		case <-ctx.Done():
		case <-b.lifetime.Done():
		}
	}
}

func (b *Balancer) announce() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.changed.fire() {
		b.reactor.Yield()
	}
}
