package valkey

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Bounds of the buffers. The largest is twice the most that the server offers.
const (
	minBuffer = 4 << 10
	maxBuffer = 32 << 20
)

const (
	// dialTimeout bounds RDMA where nothing else does, and headStart where TCP may follow.
	dialTimeout = 30 * time.Second
	headStart   = 2 * time.Second
	// How long, and for how many addresses, a Dialer remembers that it fell back.
	fallbackMemory = 30 * time.Second
	keptFallbacks  = 1024
)

var (
	errNoImmediate = fmt.Errorf("the reactor has no usable RDMA device with immediate data, which Valkey needs: %w", errors.ErrUnsupported)
	errTLS         = fmt.Errorf("the RDMA transport of Valkey has no TLS: %w", errors.ErrUnsupported)
)

// Dialer connects to Valkey servers. Only Reactor must be set. A Dialer must not be changed
// or copied after its first dial.
type Dialer struct {
	// Reactor runs the connections.
	Reactor *reactor.Reactor
	// RequireRDMA makes a dial fail where it would use TCP. So does a reactor whose
	// provider is rdma-core alone.
	RequireRDMA bool
	// ReadBuffer and WriteBuffer are the registered memory of each connection, from 4 KiB
	// to 32 MiB. Zero means 1 MiB and 512 KiB.
	ReadBuffer, WriteBuffer int
	// Source, Resolver and TypeOfService are those of [conn.Config]. TCP uses only Resolver.
	Source        string
	Resolver      *net.Resolver
	TypeOfService uint8
	// Logger is told why a server is reached by TCP. Nil means slog.Default.
	Logger *slog.Logger

	// abandoned counts the requests that no dial waits for any more.
	abandoned atomic.Int32

	mu sync.Mutex
	// fellBack says when each address was last found to need TCP.
	fellBack map[string]time.Time
}

// DialContext connects to addr, which is HOST:PORT, and fits go-redis's Options.Dialer.
// The result is a [*Conn], or a *net.TCPConn to the same address if RDMA does not reach it.
// The network is "tcp", or "rdma" for the effect of RequireRDMA.
func (d *Dialer) DialContext(ctx context.Context, network, addr string) (net.Conn, error) {
	if network != "tcp" && network != "rdma" {
		return nil, dialError(net.UnknownNetworkError(network))
	}
	return d.dial(ctx, addr, d.RequireRDMA || network == "rdma", &net.Dialer{Resolver: d.Resolver}, nil)
}

// DialWithOptions is DialContext in the form of valkey-go's ClientOption.DialCtxFn. It uses
// tcp for its Timeout, and to dial TCP. Valkey has TLS only on TCP, so with a config for
// that the result is a *tls.Conn.
func (d *Dialer) DialWithOptions(ctx context.Context, addr string, tcp *net.Dialer, secure *tls.Config) (net.Conn, error) {
	tcp = cmp.Or(tcp, &net.Dialer{Resolver: d.Resolver})
	if tcp.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, tcp.Timeout)
		defer cancel()
	}
	return d.dial(ctx, addr, d.RequireRDMA, tcp, secure)
}

func (d *Dialer) dial(ctx context.Context, addr string, required bool, tcp *net.Dialer, secure *tls.Config) (net.Conn, error) {
	readBuffer, writeBuffer := cmp.Or(d.ReadBuffer, 1<<20), cmp.Or(d.WriteBuffer, 512<<10)
	if d.Reactor == nil {
		return nil, dialError(errors.New("the reactor is nil; make one with reactor.New"))
	}
	if min(readBuffer, writeBuffer) < minBuffer || max(readBuffer, writeBuffer) > maxBuffer {
		return nil, dialError(fmt.Errorf("ReadBuffer is %d and WriteBuffer %d; use %d to %d, or 0 for the default", d.ReadBuffer, d.WriteBuffer, minBuffer, maxBuffer))
	}
	if !required && d.remembers(addr) {
		return dialTCP(ctx, addr, tcp, secure)
	}
	devices, why := d.Reactor.Devices(ctx)
	if why != nil {
		return nil, dialError(why)
	}
	// A reactor without the embedded provider was made to use nothing but RDMA.
	required = required || !slices.ContainsFunc(devices, isEmbedded)
	switch {
	case secure != nil:
		why = errTLS
	case !slices.ContainsFunc(devices, hasImmediate):
		why = errNoImmediate
	default:
		c, err := d.connect(ctx, addr, rdmaTime(ctx, required), readBuffer, writeBuffer)
		if err == nil {
			return c, nil
		}
		why = err
	}
	if required || ctx.Err() != nil || errors.Is(why, conn.ErrAddress) {
		return nil, dialError(why)
	}
	c, err := dialTCP(ctx, addr, tcp, secure)
	// A server that is down on both is given RDMA again when it is back.
	if err == nil && d.remember(addr) {
		cmp.Or(d.Logger, slog.Default()).Warn("Valkey is reached by plain TCP", "addr", addr, "because", why)
	}
	return c, err
}

func isEmbedded(d verbs.DeviceInfo) bool { return d.Capabilities.InProcess }

func hasImmediate(d verbs.DeviceInfo) bool { return d.Unusable == "" && d.Capabilities.Immediate }

// rdmaTime leaves TCP, if it may follow, at least half of the time.
func rdmaTime(ctx context.Context, required bool) time.Duration {
	deadline, bounded := ctx.Deadline()
	switch {
	case required && bounded:
		return time.Until(deadline)
	case required:
		return dialTimeout
	case bounded:
		return min(headStart, time.Until(deadline)/2)
	}
	return headStart
}

func dialTCP(ctx context.Context, addr string, tcp *net.Dialer, secure *tls.Config) (net.Conn, error) {
	if secure == nil {
		return tcp.DialContext(ctx, "tcp", addr)
	}
	return (&tls.Dialer{NetDialer: tcp, Config: secure}).DialContext(ctx, "tcp", addr)
}

func dialError(err error) error {
	return &net.OpError{Op: "dial", Net: network, Err: timeoutError{err}}
}

// timeoutError has the method that net.OpError.Timeout looks for.
type timeoutError struct{ error }

func (e timeoutError) Unwrap() error { return e.error }

func (e timeoutError) Timeout() bool { return errors.Is(e.error, context.DeadlineExceeded) }

func (d *Dialer) remembers(addr string) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return time.Since(d.fellBack[addr]) < fallbackMemory
}

// remember reports whether the fallback is news.
func (d *Dialer) remember(addr string) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	maps.DeleteFunc(d.fellBack, func(_ string, at time.Time) bool { return time.Since(at) >= fallbackMemory })
	_, known := d.fellBack[addr]
	if d.fellBack == nil {
		d.fellBack = map[string]time.Time{}
	}
	if !known && len(d.fellBack) < keptFallbacks {
		d.fellBack[addr] = time.Now()
	}
	return !known
}
