package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/callmetrics"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// BalancerConfig describes a balancer. The zero value of every field is a good default.
type BalancerConfig struct {
	// Client describes the client of each server. Its Conn.Resolver looks up the names.
	Client ClientConfig
	// Refresh is how often the names are looked up, and a server that has refused us for
	// good is tried again. Zero means 30 s.
	Refresh time.Duration
	// Health, if not nil, follows the health of a server, on a goroutine for each connection,
	// until ctx ends. It may call the server through c. Other calls go there only once it
	// has reported nil, and until it reports an error. Its last report stands if it returns.
	Health func(ctx context.Context, c *Client, report func(unhealthy error))
}

// Balancer is a client of several servers. It sends each call to the ready server that
// has the fewest of its calls unfinished, and avoids one that fails more than the others.
// It repeats a call on another only if that call cannot have run. Its methods may be called
// from any goroutine, but those that take a context wait, and so not in a callback.
type Balancer struct {
	reactor *reactor.Reactor
	cfg     BalancerConfig
	metrics *callmetrics.Recorder
	// lifetime ends with Close or the reactor, which its cause tells.
	lifetime context.Context
	end      context.CancelCauseFunc
	done     chan struct{}
	// current is what calls choose from. It is replaced, never modified.
	current atomic.Pointer[serverList]
	turn    atomic.Uint64
	servers servers

	// mu guards changed alone, which clients fire under their own locks. It has an event for
	// the waiters of each patience.
	mu      sync.Mutex
	changed [readinessLevels]event
}

// NewBalancer starts to connect to addrs, a list such as "A:PORT,B:PORT" in which a name
// stands for all its addresses. It does not wait, and may be called anywhere.
func NewBalancer(r *reactor.Reactor, addrs string, cfg BalancerConfig) (*Balancer, error) {
	targets, clean, err := address.ParseRemotes(addrs)
	if err == nil {
		err = cfg.Client.resolve()
	}
	cfg.Refresh = cmp.Or(cfg.Refresh, 30*time.Second)
	if cfg.Refresh < 0 {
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
	for _, each := range b.current.Load().backends {
		if each.usable() != nil {
			addrs = append(addrs, each.client.addr)
		}
	}
	return addrs
}

// WaitReady waits until a server is ready or ctx ends. It fails at once if the balancer
// has ended, or if every name is unknown and every server has refused it for good or
// failed its TLS handshake. With Conn.NoRetry it also fails when every server has once.
// The error wraps that of the lookup or the dial.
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
		tried   []*clientConn
		refusal error
	)
	for {
		cc := b.pick(tried)
		if cc == nil && refusal != nil {
			return result, refusal
		}
		if cc == nil {
			timing := b.metrics.Start()
			cc, err = b.await(ctx, tried, patience)
			if err != nil {
				recordCalled(timing, call.Method, err)
				return result, &CallError{Method: call.Method, Err: err}
			}
		}
		result, err = try(cc.client, ctx, call)
		if err == nil {
			return result, nil
		}
		failure, _ := errors.AsType[*CallError](err)
		_, inFlight := errors.AsType[*conn.InFlightError](err)
		switch {
		case failure.MayHaveRun, inFlight:
			return result, err
		case errors.Is(err, ErrOverloaded):
			refusal = err
		case !errors.Is(err, ErrNotReady) && !errors.Is(err, net.ErrClosed):
			return result, err
		}
		tried = append(tried, cc)
	}
}
