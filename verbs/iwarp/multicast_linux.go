package iwarp

import (
	"errors"
	"fmt"
	"hash/crc32"
	"net/netip"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/sock"
)

const (
	// groupPort is the UDP port of every group, since RDMA's have none.
	groupPort = 7472
	// groupQP is the number that RDMA gives a group.
	groupQP = 0xFFFFFF
)

var errNoInterface = invalid("a group needs an endpoint bound to one address, which picks its interface")

// membership has a socket of its own, so that any number of endpoints can be in
// one group. A failed one has none.
type membership struct {
	fd    sock.FD
	watch verbs.Watch
	// carried is the group's address, if it travels inside a carrier.
	carried []byte
	left    bool
}

func (id *datagramID) Join(group netip.Addr) error {
	group = group.Unmap()
	switch {
	case id.fd == sock.None:
		return id.wrongState("join a group on")
	case !group.IsMulticast():
		return invalid("%v is not a multicast address", group)
	case id.local.Addr().IsUnspecified():
		return errNoInterface
	case group.Is4() != id.local.Addr().Is4():
		return invalid("group %v and endpoint %v are of different families", group, id.local.Addr())
	case id.groups[group] != nil:
		return fmt.Errorf("iwarp: already in group %v: %w", group, syscall.EADDRINUSE)
	}
	m := &membership{}
	listenOn, local := group, id.local.Addr()
	if id.carries(group) {
		m.carried, listenOn, local = group.AsSlice(), carrierOf(group), carrierSource
	}
	fd, err := sock.Join(netip.AddrPortFrom(listenOn, groupPort), local)
	if err == nil {
		err = fd.Set(syscall.SOL_SOCKET, syscall.SO_RCVBUF, datagramBuffer)
	}
	if err == nil {
		m.watch, err = id.stack.host.Watch(int(fd), verbs.Readable, func(verbs.Readiness) { id.receive(fd, m.carried) })
	}
	event := verbs.Event{Kind: verbs.EventMulticastJoin, ID: id, Group: group, Peer: verbs.Peer{IP: group, QP: groupQP}}
	m.fd, err = fd.Unless(err)
	if err != nil {
		event = verbs.Event{Kind: verbs.EventMulticastError, ID: id, Group: group, Status: statusOf(err), Cause: err}
	}
	if id.groups == nil {
		id.groups = map[netip.Addr]*membership{}
	}
	id.groups[group] = m
	id.stack.raise(pendingEvent{Event: event, subject: &id.identity, membership: m})
	return nil
}

func (id *datagramID) Leave(group netip.Addr) error {
	m := id.groups[group.Unmap()]
	if m == nil {
		return fmt.Errorf("iwarp: not in group %v: %w", group, syscall.EADDRNOTAVAIL)
	}
	delete(id.groups, group.Unmap())
	if id.qp != nil {
		id.qp.drops += m.fd.Drops()
	}
	m.left = true
	if m.watch != nil {
		m.watch.Stop()
	}
	m.fd.Close()
	return nil
}

// Linux routes no IPv6 multicast on loopback. There, an IPv6 group travels in an
// IPv4 one, its carrier, with its own address ahead of each packet.

var carrierSource = sock.Loopback(netip.IPv4Unspecified())

func (id *datagramID) carries(group netip.Addr) bool {
	return group.Is6() && id.local.Addr() == netip.IPv6Loopback()
}

func carrierOf(group netip.Addr) netip.Addr {
	sum := crc32.ChecksumIEEE(group.AsSlice())
	return netip.AddrFrom4([4]byte{239, byte(sum >> 16), byte(sum >> 8), byte(sum)})
}

func (q *datagramQP) openCarrier() error {
	if q.carrier != sock.None {
		return nil
	}
	fd, err := sock.Open(syscall.SOCK_DGRAM, carrierSource)
	if err == nil {
		err = errors.Join(fd.Bind(netip.AddrPortFrom(carrierSource, 0)), fd.MulticastFrom(carrierSource))
	}
	q.carrier, err = fd.Unless(err)
	return err
}
