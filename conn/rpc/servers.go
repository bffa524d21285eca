package rpc

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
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
	listed  map[listedAddr]*backend
	// clients also holds those that have left the list and are finishing their calls.
	clients map[*Client]struct{}
}

// name is a host name on the list. As for a dial, it has a query for each family of
// addresses, and either's answer is used without the other.
type name [len(families)]query

var families = [...]string{"ip6", "ip4"}

// query keeps its addresses when a lookup fails, unless the other family then has some.
type query struct {
	addrs             []netip.Addr
	err               error
	looking, answered bool
}

// serverList is what calls choose from.
type serverList struct {
	backends []*backend
	// names has the status of each name without an address.
	names []status
}

// best returns the best readiness of any server or name.
func (f *serverList) best() status {
	best := status{readinessLevels, errors.New("there are no servers yet")}
	for _, each := range f.backends {
		s := each.status.Load()
		if s.readiness < best.readiness {
			best = *s
		}
	}
	for _, s := range f.names {
		if s.readiness < best.readiness {
			best = s
		}
	}
	return best
}

func (s *servers) start(b *Balancer, targets []address.Target) {
	s.balancer, s.stale, s.clients = b, make(chan struct{}, 1), make(map[*Client]struct{})
	b.current.Store(new(serverList))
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
	regular, soon := time.NewTicker(b.cfg.Refresh), time.NewTimer(b.cfg.Refresh)
	defer regular.Stop()
	soon.Stop()
	for last := time.Now(); b.lifetime.Err() == nil; {
		select {
		case <-b.lifetime.Done():
		case <-s.stale:
			soon.Reset(time.Until(last.Add(minRefresh)))
		case last = <-soon.C:
			s.refresh(false)
		case last = <-regular.C:
			s.refresh(true)
		}
	}
	s.close(context.Cause(b.lifetime))
	s.running.Wait()
	close(b.done)
}

// close follows the end of the balancer's lifetime, after which nothing is started.
func (s *servers) close(cause error) {
	s.balancer.announce()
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

// refresh looks up the names. A slow one, which Refresh has timed, also starts again on the
// servers that have failed for good.
func (s *servers) refresh(slow bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.balancer.lifetime.Err() != nil {
		return
	}
	for host := range s.names {
		s.lookUpLocked(host)
	}
	if !slow {
		return
	}
	for at, each := range s.listed {
		if each.status.Load().readiness == failed {
			delete(s.listed, at)
			each.client.drain()
		}
	}
	s.applyLocked()
}

func (s *servers) lookUpLocked(host string) {
	b, n := s.balancer, s.names[host]
	for i, family := range families {
		q := &n[i]
		if q.looking || b.lifetime.Err() != nil {
			continue
		}
		q.looking = true
		s.running.Go(func() {
			ctx, cancel := context.WithTimeout(b.lifetime, cmp.Or(b.cfg.Client.Conn.HandshakeTimeout, lookupTimeout))
			defer cancel()
			addrs, err := address.Lookup(ctx, cmp.Or(b.cfg.Client.Conn.Resolver, net.DefaultResolver), family, host)
			s.mu.Lock()
			defer s.mu.Unlock()
			q.looking, q.answered, q.err = false, true, err
			if err == nil {
				q.addrs = addrs
			}
			n.forgetAbsent()
			s.applyLocked()
		})
	}
}

// forgetAbsent drops the addresses of a family that a name no longer has.
func (n *name) forgetAbsent() {
	for i := range n {
		other := &n[1-i]
		if isAbsent(n[i].err) && other.answered && other.err == nil {
			n[i].addrs = nil
		}
	}
}

// isAbsent tells an answer without addresses from no answer.
func isAbsent(err error) bool {
	dns, isDNS := errors.AsType[*net.DNSError](err)
	return err != nil && (!isDNS || dns.IsNotFound) && !errors.Is(err, context.DeadlineExceeded)
}

// status is for a name that has no address.
func (n *name) status(host string) status {
	best := status{readiness: readinessLevels}
	for _, q := range n {
		s := status{retrying, q.err}
		if !q.answered {
			s = status{connecting, errors.New("looking up " + host)}
		} else if isAbsent(q.err) {
			s.readiness = failed
		}
		if s.readiness <= best.readiness {
			best = s
		}
	}
	return best
}

// applyLocked starts a client for each new address, and drains those that have gone.
func (s *servers) applyLocked() {
	b, old := s.balancer, s.listed
	if b.lifetime.Err() != nil {
		return
	}
	now := new(serverList)
	s.listed = make(map[listedAddr]*backend)
	for _, t := range s.targets {
		addrs := []netip.Addr{t.IP}
		if !t.IP.IsValid() {
			n := s.names[t.Host]
			addrs = slices.Concat(n[0].addrs, n[1].addrs)
			if len(addrs) == 0 {
				now.names = append(now.names, n.status(t.Host))
				s.refreshSoon()
			}
		}
		for _, addr := range addrs {
			at := listedAddr{t.Host, netip.AddrPortFrom(addr, t.Port)}
			if s.listed[at] != nil || len(now.backends) == maxServers {
				continue
			}
			each := old[at]
			delete(old, at)
			if each == nil {
				each = b.newBackend(at)
				s.trackLocked(each.client)
			}
			s.listed[at], now.backends = each, append(now.backends, each)
		}
	}
	b.current.Store(now)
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
