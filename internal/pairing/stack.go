// Package pairing connects InfiniBand and RoCE QPs between two hosts that know only each
// other's ordinary addresses. The ends exchange their ports over TCP, prove a path with a
// probe, and then bring the QPs up themselves. The socket stays open, and its end is the
// disconnect. To the code above, all that is a verbs.Stack like any other.
package pairing

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/rdmareactor/rdmareactor/internal/tcpport"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// How long, and for how many addresses, a stack remembers that pairing failed.
const (
	failureMemory = 30 * time.Second
	keptFailures  = 4096
)

var (
	errNoPort    = fmt.Errorf("this host has no active InfiniBand or RoCE port: %w", errors.ErrUnsupported)
	errHungUp    = fmt.Errorf("the peer closed the connection during the handshake: %w", syscall.ECONNRESET)
	errWrongHost = errors.New("the path leads to another host than the socket does")
)

// Stack pairs the ports of one stack over the sockets of another, on their loop. Its IDs
// only dial, or come from Serve.
type Stack struct {
	host    verbs.Host
	sink    verbs.Sink
	rdma    verbs.Pairer
	sockets tcpport.SocketStack

	failures *simplelru.LRU[destination, failure]
	// undestroyed counts the probes and detached IDs that Close waits for.
	undestroyed int
	onClosed    func()
}

type destination struct {
	source netip.Addr
	remote netip.AddrPort
	pair   int
}

type failure struct {
	at  time.Time
	why error
}

// New returns nil unless one stack is a verbs.Pairer and the other a tcpport.SocketStack. The
// result must be closed before them.
func New(host verbs.Host, sink verbs.Sink, rdma, tcp verbs.Stack) *Stack {
	s := &Stack{host: host, sink: sink}
	s.rdma, _ = rdma.(verbs.Pairer)
	s.sockets, _ = tcp.(tcpport.SocketStack)
	if s.rdma == nil || s.sockets == nil {
		return nil
	}
	// It fails only for a size below 1.
	s.failures, _ = simplelru.NewLRU[destination, failure](keptFailures, nil)
	return s
}

// HasPorts reports whether there is any to pair.
func (s *Stack) HasPorts() bool { return len(s.rdma.PortAddresses()) > 0 }

// Devices lists none, because they are the other stack's.
func (*Stack) Devices(result func([]verbs.DeviceInfo, error)) { result(nil, nil) }

// NewID implements verbs.Stack.
func (s *Stack) NewID(service verbs.Service) (verbs.ID, error) {
	if service != verbs.Reliable {
		return nil, unsupported("datagrams")
	}
	return &id{stack: s}, nil
}

// Close implements verbs.Stack.
func (s *Stack) Close(done func()) {
	s.onClosed = done
	s.closeIfIdle()
}

func (s *Stack) destroyed() {
	s.undestroyed--
	s.closeIfIdle()
}

func (s *Stack) closeIfIdle() {
	if s.onClosed != nil && s.undestroyed == 0 {
		s.host.Defer(s.onClosed)
		s.onClosed = nil
	}
}

// recall returns why pairing has lately failed, or nil.
func (s *Stack) recall(d destination) error {
	f, known := s.failures.Peek(d)
	age := s.host.Now().Sub(f.at)
	if !known || age >= failureMemory {
		return nil
	}
	return fmt.Errorf("remembered from %v ago: %w", age.Round(time.Millisecond), f.why)
}

func (s *Stack) remember(d destination, why error) { s.failures.Add(d, failure{s.host.Now(), why}) }

func unsupported(what string) error {
	return fmt.Errorf("a paired connection has no %s: %w", what, errors.ErrUnsupported)
}
