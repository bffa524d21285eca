package iwarp

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/sock"
)

// idState is the stage of an ID:
//
//	dial:    idle or bound → addrResolved → routeResolved → dialling → awaitingReply → established
//	listen:  idle → bound → listening
//	accept:  arriving → requested → accepting → established
//	always:  → ended → closed
type idState uint8

const (
	idle idState = iota
	bound
	listening
	addrResolved
	routeResolved
	dialling
	awaitingReply
	arriving
	requested
	accepting
	established
	ended
	closed
)

var stateNames = [...]string{
	"unbound", "bound", "listening", "resolved but has no route", "resolved", "connecting", "connecting",
	"arriving", "an unanswered request", "being accepted", "connected", "finished", "closed",
}

// identity is what the IDs of both services share: addresses and a socket.
type identity struct {
	stack *stack
	// self is the whole ID.
	self          verbs.ID
	local, remote netip.AddrPort
	watch         verbs.Watch
	timer         verbs.Timer
	fd            sock.FD
	state         idState
	tos           uint8
	// dualStack marks an IPv6 socket that also serves IPv4.
	dualStack bool
}

func (id *identity) wrongState(action string) error {
	return invalid("cannot %s an ID that is %s", action, stateNames[id.state])
}

func (id *identity) raise(event verbs.Event) {
	event.ID = id.self
	id.stack.raise(pendingEvent{Event: event, subject: id})
}

func (id *identity) raiseFailure(kind verbs.EventKind, cause error) {
	id.raise(verbs.Event{Kind: kind, Status: statusOf(cause), Cause: cause})
}

// dialFailure picks the event for a dial that ended without an answer.
func dialFailure(cause error) verbs.EventKind {
	errno, _ := errors.AsType[syscall.Errno](cause)
	switch errno {
	case syscall.ECONNREFUSED, syscall.ECONNRESET:
		return verbs.EventRejected
	case syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.ENETUNREACH:
		return verbs.EventUnreachable
	default:
		return verbs.EventConnectError
	}
}

func (id *identity) SetOptions(options verbs.IDOptions) error {
	id.tos = options.TypeOfService
	if id.fd == sock.None {
		return nil
	}
	return id.fd.SetTOS(id.tos)
}

func (id *identity) Path() verbs.Path {
	path := verbs.Path{Local: id.local, Remote: id.remote}
	addr := id.local.Addr()
	if addr.IsValid() && !addr.IsUnspecified() {
		path.Device, path.Port, path.MTU = &id.stack.device, 1, mtu
	}
	return path
}

// bind gives the ID a socket of the given type at addr.
func (id *identity) bind(socketType int, addr netip.AddrPort) error {
	addr = sock.Unmap(addr)
	if !addr.IsValid() {
		return invalid("cannot bind to the zero address")
	}
	if addr.Addr().IsMulticast() {
		return fmt.Errorf("iwarp: bind to the group %v: %w", addr, syscall.EADDRNOTAVAIL)
	}
	fd, err := sock.Open(socketType, addr.Addr())
	if err != nil {
		return err
	}
	// Sockets with SO_REUSEADDR can share a port until one listens, so it is set
	// only to get past the remains of an earlier listener.
	err = fd.Bind(addr)
	if errors.Is(err, syscall.EADDRINUSE) && socketType == syscall.SOCK_STREAM {
		err = errors.Join(fd.Set(syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1), fd.Bind(addr))
	}
	if err == nil {
		addr, err = fd.Local()
	}
	if err == nil {
		err = fd.SetTOS(id.tos)
	}
	id.fd, err = fd.Unless(err)
	if err == nil {
		id.local, id.dualStack = addr, addr.Addr() == netip.IPv6Unspecified()
	}
	return err
}

// resolve finds the source address for dst. If that succeeds, so must ready.
func (id *identity) resolve(src netip.Addr, dst netip.AddrPort, ready func(netip.Addr) error) error {
	if id.state != idle && id.state != bound {
		return id.wrongState("resolve an address on")
	}
	dst = sock.Unmap(dst)
	if !dst.IsValid() {
		return invalid("cannot resolve the zero address")
	}
	if dst.Addr().IsUnspecified() {
		dst = netip.AddrPortFrom(sock.Loopback(dst.Addr()), dst.Port())
	}
	local := id.local.Addr()
	if id.state == bound && (!local.IsUnspecified() || !src.IsValid() && !id.dualStack) {
		src = local
	}
	src = src.Unmap()
	if src.IsValid() && src.Is4() != dst.Addr().Is4() && src != netip.IPv6Unspecified() {
		return invalid("source %v and destination %v are of different families", src, dst)
	}
	if src.IsUnspecified() {
		src = netip.Addr{}
	}
	src, err := sock.Source(src, dst)
	if err == nil {
		err = ready(src)
	}
	if err != nil {
		id.raiseFailure(verbs.EventAddrError, err)
		return nil
	}
	id.state, id.local, id.remote = addrResolved, netip.AddrPortFrom(src, id.local.Port()), dst
	id.raise(verbs.Event{Kind: verbs.EventAddrResolved})
	return nil
}

func (id *identity) ResolveRoute() error {
	if id.state != addrResolved {
		return id.wrongState("resolve a route on")
	}
	id.state = routeResolved
	id.raise(verbs.Event{Kind: verbs.EventRouteResolved})
	return nil
}

func (id *identity) setTimer(d time.Duration, fire func()) {
	id.stopTimer()
	id.timer = id.stack.host.NewTimer(fire)
	id.timer.Reset(d)
}

func (id *identity) stopTimer() {
	if id.timer != nil {
		id.timer.Stop()
		id.timer = nil
	}
}

func (id *identity) stopWatch() {
	if id.watch != nil {
		id.watch.Stop()
		id.watch = nil
	}
}

// takeSocket leaves the ID with no socket, watch or timer.
func (id *identity) takeSocket() sock.FD {
	id.stopTimer()
	id.stopWatch()
	fd := id.fd
	id.fd = sock.None
	return fd
}

func checkPrivateData(data []byte) error {
	if len(data) > maxPrivateData {
		return fmt.Errorf("iwarp: %w: %d bytes, and the limit is %d", verbs.ErrPrivateDataSize, len(data), maxPrivateData)
	}
	return nil
}
