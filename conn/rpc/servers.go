package rpc

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const (
	maxServers    = 1024
	lookupTimeout = 10 * time.Second
	// minRefresh spaces out the lookups that lost servers and failed lookups ask for.
	minRefresh = time.Second
)

// servers keeps a balancer's backends in step with its list and the names on it.
type servers struct {
	balancer *Balancer
	stale    chan struct{}
	// running counts the lookups and the clients.
	running sync.WaitGroup

	mu      sync.Mutex
	targets []address.Target
	names   map[string]*name
	listed  map[endpoint]*backend
	// clients also holds those that have left the list and are finishing their calls.
	clients map[*Client]struct{}
}

// name is a host name on the list. It keeps its addresses when a lookup fails.
type name struct {
	addrs   []netip.Addr
	err     error
	looking bool
}

func (s *servers) start(b *Balancer, targets []address.Target) {
	s.balancer, s.stale, s.clients = b, make(chan struct{}, 1), make(map[*Client]struct{})
	s.replace(targets)
	go s.maintain()
}

func (s *servers) refreshSoon() {
	select {
	case s.stale <- struct{}{}:
	default:
	}
}

// maintain refreshes the list until the balancer ends.
func (s *servers) maintain() {
	b := s.balancer
	unwatch := context.AfterFunc(hostOf(b.reactor).Lifetime(), func() { b.end(reactor.ErrClosed) })
	defer unwatch()
	timer := time.NewTimer(b.cfg.Refresh)
	defer timer.Stop()
	for last := time.Now(); b.lifetime.Err() == nil; {
		select {
		case <-b.lifetime.Done():
		case <-s.stale:
			timer.Reset(time.Until(last.Add(min(minRefresh, b.cfg.Refresh))))
		case last = <-timer.C:
			timer.Reset(b.cfg.Refresh)
			s.refresh()
		}
	}
	s.close(context.Cause(b.lifetime))
	s.running.Wait()
	close(b.done)
}

// close follows the end of the balancer's lifetime, after which nothing is started.
func (s *servers) close(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.clients {
		c.end(cause)
	}
}

func (s *servers) replace(targets []address.Target) {
	s.mu.Lock()
	defer s.mu.Unlock()
	old := s.names
	s.targets, s.names = targets, make(map[string]*name)
	for _, t := range targets {
		if t.IP.IsValid() || s.names[t.Host] != nil {
			continue
		}
		s.names[t.Host] = cmp.Or(old[t.Host], new(name))
		s.lookUpLocked(t.Host)
	}
	s.applyLocked()
}

func (s *servers) refresh() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.balancer.lifetime.Err() != nil {
		return
	}
	for host := range s.names {
		s.lookUpLocked(host)
	}
	for at, each := range s.listed {
		if outlook, _ := each.outlook(); outlook == failed {
			delete(s.listed, at)
			each.client.drain()
		}
	}
	s.applyLocked()
}

func (s *servers) lookUpLocked(host string) {
	b, n := s.balancer, s.names[host]
	if n.looking || b.lifetime.Err() != nil {
		return
	}
	n.looking = true
	s.running.Go(func() {
		ctx, cancel := context.WithTimeout(b.lifetime, lookupTimeout)
		defer cancel()
		addrs, err := address.Lookup(ctx, cmp.Or(b.cfg.Client.Conn.Resolver, net.DefaultResolver), "ip", host)
		s.mu.Lock()
		defer s.mu.Unlock()
		if n.looking, n.err = false, err; err == nil {
			n.addrs = addrs
		} else if len(n.addrs) == 0 {
			s.refreshSoon()
		}
		s.applyLocked()
	})
}

// applyLocked starts a client for each new address, and drains those that have gone.
func (s *servers) applyLocked() {
	b, old := s.balancer, s.listed
	if b.lifetime.Err() != nil {
		return
	}
	var all []*backend
	s.listed = make(map[endpoint]*backend)
	for _, t := range s.targets {
		addrs := []netip.Addr{t.IP}
		if !t.IP.IsValid() {
			addrs = s.names[t.Host].addrs
		}
		for _, addr := range addrs {
			at := endpoint{t.Host, netip.AddrPortFrom(addr, t.Port)}
			if s.listed[at] != nil || len(all) == maxServers {
				continue
			}
			each := old[at]
			if delete(old, at); each == nil {
				each = b.newBackend(at)
				s.trackLocked(each.client)
			}
			s.listed[at], all = each, append(all, each)
		}
	}
	b.current.Store(&all)
	for _, each := range old {
		each.client.drain()
	}
	b.announce()
}

func (s *servers) trackLocked(c *Client) {
	s.clients[c] = struct{}{}
	s.running.Go(func() {
		<-c.Done()
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.clients, c)
	})
}

// outlook returns the best of any server or name, and why that one is not ready.
func (s *servers) outlook() (best outlook, why error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	consider := func(o outlook, cause error) {
		if why == nil || o < best {
			best, why = o, cause
		}
	}
	for _, each := range *s.balancer.current.Load() {
		if consider(each.outlook()); best == connecting {
			return best, why
		}
	}
	for host, n := range s.names {
		switch dns, _ := errors.AsType[*net.DNSError](n.err); {
		case len(n.addrs) > 0:
		case n.err == nil:
			consider(connecting, errors.New("looking up "+host))
		case dns != nil && dns.IsNotFound:
			consider(failed, errors.New(n.err.Error()))
		default:
			consider(retrying, errors.New(n.err.Error()))
		}
	}
	return best, why
}
