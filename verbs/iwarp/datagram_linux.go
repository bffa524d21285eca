package iwarp

import (
	"bytes"
	"errors"
	"net/netip"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/sock"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/ud"
)

const (
	datagramBudget = 64
	// datagramBuffer is asked of the kernel for bursts; net.core.rmem_max caps it.
	datagramBuffer = 1 << 20
)

// datagramID is a datagram endpoint, or one end of a request for one's address.
type datagramID struct {
	identity
	qp     *datagramQP
	groups map[netip.Addr]*membership
	// At most one of these is set: while the ID listens, while it waits for an
	// answer, and while it owes one.
	answerer *answerer
	query    *query
	question *question
}

func (s *stack) newDatagramID() *datagramID {
	id := &datagramID{}
	id.identity = identity{stack: s, self: id, fd: sock.None}
	return id
}

func (id *datagramID) Bind(addr netip.AddrPort) error {
	if id.state != idle {
		return id.wrongState("bind")
	}
	err := id.openSocket(addr)
	if err == nil {
		id.state = bound
	}
	return err
}

// openSocket does nothing if the ID has a socket.
func (id *datagramID) openSocket(addr netip.AddrPort) error {
	if id.fd != sock.None {
		return nil
	}
	err := id.bind(syscall.SOCK_DGRAM, addr)
	if err != nil {
		return err
	}
	local := id.local.Addr()
	err = errors.Join(id.fd.Set(syscall.SOL_SOCKET, syscall.SO_RCVBUF, datagramBuffer), id.fd.WantDestination(local))
	if err == nil && !local.IsUnspecified() {
		err = id.fd.MulticastFrom(local)
	}
	if err == nil {
		id.watch, err = id.stack.host.Watch(int(id.fd), verbs.Readable, id.ready)
	}
	if err != nil {
		id.takeSocket().Close()
	}
	return err
}

func (id *datagramID) ResolveAddr(src netip.Addr, dst netip.AddrPort) error {
	return id.resolve(src, dst, func(src netip.Addr) error { return id.openSocket(netip.AddrPortFrom(src, 0)) })
}

func (id *datagramID) ready(ready verbs.Readiness) {
	if ready&verbs.Writable != 0 {
		id.qp.transmit()
	}
	if ready&verbs.Readable != 0 {
		id.receive(id.fd, nil)
	}
}

// receive serves the ID's own socket or that of one of its groups.
func (id *datagramID) receive(fd sock.FD, carried []byte) {
	s := id.stack
	for range datagramBudget {
		// The room for a header is larger than a datagram's, so an oversized one shows.
		n, from, to, errno := s.envelope.Receive(fd, s.inbox[:len(carried)+ud.MaxHeader+mtu])
		if errno != 0 {
			break
		}
		b, ours := bytes.CutPrefix(s.inbox[:n], carried)
		packet, ok := ud.Parse(b)
		if carried != nil {
			from = sock.Far{IP: netip.IPv6Loopback().As16(), Port: uint16(packet.QP)}
		}
		switch {
		case !ours:
		case ok && packet.Kind == ud.Request && fd == id.fd:
			id.asked(packet, from, to)
		case id.qp == nil:
		case !ok || packet.Kind > ud.SolicitedData || !id.qp.deliver(packet, from):
			id.qp.drops++
		}
	}
	s.deliver()
}

func (id *datagramID) Disconnect() error { return invalid("a datagram ID has no connection to end") }

func (id *datagramID) Detach() (verbs.Ticket, error) {
	return nil, unsupported("way to move a datagram request between loops")
}

func (id *datagramID) Close(done func()) {
	if id.state != closed {
		for group := range id.groups {
			_ = id.Leave(group)
		}
		if id.state == requested {
			id.answer(ud.Packet{Kind: ud.Reject})
		}
		id.endQuery()
		if id.qp != nil {
			id.qp.destroy()
			id.qp.carrier.Close()
		}
		id.takeSocket().Close()
		id.state, id.answerer = closed, nil
	}
	id.stack.host.Defer(done)
}
