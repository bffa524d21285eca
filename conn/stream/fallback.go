package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const (
	defaultFallBackAfter = time.Second
	// A reactor remembers for longMemory a server that has answered in another protocol or
	// hung up, and for briefMemory one that may only be slow or starting.
	longMemory  = 30 * time.Second
	briefMemory = 3 * time.Second
	keptServers = 1024
	// lineEnd follows the greeting, so that a server which reads lines answers at once.
	lineEnd = "\r\n"
)

// plainServers is the addresses that a reactor's dials have lately reached by plain TCP.
type plainServers struct {
	mu sync.Mutex
	// until says when each is to be tried as a stream again.
	until map[string]time.Time
}

func (s *plainServers) has(key string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Now().Before(s.until[key])
}

// add reports whether the server is news.
func (s *plainServers) add(key string, memory time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, known := s.until[key]
	if !known && len(s.until) == keptServers {
		maps.DeleteFunc(s.until, func(_ string, until time.Time) bool { return time.Now().After(until) })
	}
	if known || len(s.until) < keptServers {
		s.until[key] = time.Now().Add(memory)
	}
	return !known
}

func (s *plainServers) remove(key string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.until, key)
}

// plainDialer returns what dials TCP in place of a stream, or why nothing can.
func (d Dialer) plainDialer() (*net.Dialer, error) {
	cfg := &d.Config.Conn
	switch {
	case d.Reactor == nil:
		return nil, errNoReactor
	case cfg.TLS != nil || cfg.Resume != 0:
		return nil, errors.New("FallBack would lose Conn.TLS or Conn.Resume; leave them unset, and use crypto/tls above the dialer")
	case d.FallBackAfter != 0 && d.FallBackAfter < time.Millisecond:
		return nil, fmt.Errorf("FallBackAfter is %v; use 1ms or more, or 0 for the default", d.FallBackAfter)
	}
	plain := &net.Dialer{Resolver: cfg.Resolver, Timeout: cmp.Or(cfg.HandshakeTimeout, 10*time.Second)}
	if cfg.Source == "" {
		return plain, nil
	}
	source, err := netip.ParseAddr(strings.Trim(cfg.Source, "[] "))
	if err != nil {
		return nil, fmt.Errorf("with FallBack, Conn.Source must be an IP address: %w", err)
	}
	plain.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(source, 0))
	return plain, nil
}

func (d Dialer) dialOrFallBack(ctx context.Context, network, addr string) (net.Conn, error) {
	plain, err := d.plainDialer()
	if err != nil {
		return nil, err
	}
	e := (*engine.Engine)(d.Reactor)
	servers := engine.Local(e, func(*engine.Engine) *plainServers { return &plainServers{until: map[string]time.Time{}} })
	key := network + " " + addr
	if servers.has(key) && !e.Closed() {
		c, err := dialPlain(ctx, plain, network, addr)
		if err != nil {
			// It may come back as one of ours.
			servers.remove(key)
		}
		return c, err
	}
	attempt, cancel := context.WithTimeout(ctx, d.patience(ctx))
	defer cancel()
	d.Config.greetingEnd = lineEnd
	stream, why := d.dialStream(attempt, network, addr)
	if why == nil {
		servers.remove(key)
		return stream, nil
	}
	if ctx.Err() != nil || !mayBePlain(why) {
		return nil, why
	}
	c, err := dialPlain(ctx, plain, network, addr)
	if err == nil && servers.add(key, memoryAfter(why)) {
		e.Loop().Logger().Warn("a stream fell back to plain TCP", "addr", addr, "because", why)
	}
	return c, err
}

// patience leaves TCP at least half of the time.
func (d Dialer) patience(ctx context.Context) time.Duration {
	patience := cmp.Or(d.FallBackAfter, defaultFallBackAfter)
	deadline, bounded := ctx.Deadline()
	if bounded {
		return min(patience, time.Until(deadline)/2)
	}
	return patience
}

// mayBePlain reports whether a dial has failed without a word from a listener of ours.
func mayBePlain(err error) bool {
	_, dialled := errors.AsType[*conn.DialError](err)
	_, rejected := errors.AsType[*conn.RejectedError](err)
	return (dialled || errors.Is(err, context.DeadlineExceeded)) && !rejected && !errors.Is(err, reactor.ErrClosed)
}

func memoryAfter(why error) time.Duration {
	if errors.Is(why, context.DeadlineExceeded) || errors.Is(why, os.ErrDeadlineExceeded) || errors.Is(why, syscall.ECONNREFUSED) {
		return briefMemory
	}
	return longMemory
}

// dialPlain tries the addresses of a list in turn.
func dialPlain(ctx context.Context, plain *net.Dialer, network, addr string) (net.Conn, error) {
	var first error
	for part := range strings.SplitSeq(addr, ",") {
		target, err := address.ParseRemote(part)
		if err != nil {
			return nil, err
		}
		c, err := plain.DialContext(ctx, network, target.String())
		if err == nil {
			return c, nil
		}
		first = cmp.Or(first, err)
	}
	return nil, first
}
