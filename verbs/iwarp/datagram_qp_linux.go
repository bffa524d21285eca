package iwarp

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/sock"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/ud"
)

// datagramQP is a UD QP on its ID's UDP socket. The low 16 bits of its number
// are the port; the others tell apart equal ports at different addresses.
type datagramQP struct {
	queues
	id    *datagramID
	drops uint64
	// carrier sends to carried groups, once there is a need.
	carrier sock.FD
}

func (id *datagramID) CreateQP(pd verbs.PD, cfg verbs.QPConfig, result func(verbs.QP, error)) {
	result(id.createQP(pd, cfg))
}

func (id *datagramID) createQP(pd verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	switch {
	case id.qp != nil:
		return nil, invalid("the ID has a QP already")
	case id.state == idle || id.state == closed:
		return nil, id.wrongState("create a QP on")
	}
	// A request has no socket until it is given a QP of its own.
	err := id.openSocket(netip.AddrPortFrom(id.local.Addr(), 0))
	if err != nil {
		return nil, err
	}
	number := uint32(id.local.Port())
	for id.stack.qps[number] != nil {
		number += 1 << 16
	}
	q := &datagramQP{id: id, carrier: sock.None}
	err = q.init(id.stack, q, number, pd, cfg)
	if err != nil {
		return nil, err
	}
	id.qp, q.state = q, verbs.QPReady
	return q, nil
}

func (q *datagramQP) Query() (verbs.QPStatus, error) { return verbs.QPStatus{State: q.state}, nil }

func (q *datagramQP) abort(error) { q.flush() }

func (q *datagramQP) Drops() uint64 {
	drops := q.drops + q.id.fd.Drops()
	for _, m := range q.id.groups {
		drops += m.fd.Drops()
	}
	return drops
}

func (q *datagramQP) PostSend(requests []verbs.SendRequest) (int, error) {
	return q.postEach(requests, q.post)
}

func (q *datagramQP) post(r *verbs.SendRequest) error {
	to, _ := r.To.(*address)
	size := sizeOf(r.Segments)
	switch {
	case r.Op == verbs.OpSendImmediate:
		return unsupported("immediate data")
	case r.Op != verbs.OpSend:
		return invalid("a datagram QP can only send")
	case to == nil || to.domain != q.domain:
		return invalid("a datagram needs an open address of its QP's PD")
	case size > mtu:
		return fmt.Errorf("iwarp: a datagram has %d bytes, and the limit is %d: %w", size, mtu, syscall.EMSGSIZE)
	case to.group.IsValid() && q.id.local.Addr().IsUnspecified():
		return errNoInterface
	case q.id.carries(to.group):
		err := q.openCarrier()
		if err != nil {
			return err
		}
	}
	w, err := q.enqueue(r)
	if err == nil {
		w.to = to
	}
	return err
}

func (q *datagramQP) transmit() {
	s, want := q.stack, verbs.Readable
	for w := q.sends.head; w != nil; w = q.sends.head {
		packet := ud.Packet{QP: q.number}
		if w.flags&verbs.Solicited != 0 {
			packet.Kind = ud.SolicitedData
		}
		fd, to, header := q.id.fd, w.to.Far, s.batch.scratch[:0]
		if q.id.carries(w.to.group) {
			fd, to, header = q.carrier, w.to.carrier, append(header, w.to.IP[:]...)
		}
		header = packet.Append(header)
		b := header[:len(header)+w.size]
		if !q.readable(w) || !gather(b[len(header):], w.segments, 0) {
			w.status = verbs.StatusLocalProtection
			q.flush()
			break
		}
		// Any other error loses the datagram, as a fabric may.
		if s.envelope.Send(fd, b, netip.Addr{}, to) == syscall.EAGAIN {
			want |= verbs.Writable
			break
		}
		q.completeSend(verbs.StatusOK)
	}
	if q.id.watch.Want(want) != nil {
		q.flush()
	}
}

// deliver reports false if the datagram is dropped.
func (q *datagramQP) deliver(packet ud.Packet, from sock.Far) bool {
	if q.state != verbs.QPReady || len(packet.Payload) > mtu || uint16(packet.QP) != from.Port {
		return false
	}
	w := q.takeReceive()
	if w == nil {
		return false
	}
	var header [verbs.DatagramHeaderSize]byte
	binary.BigEndian.PutUint32(header[copy(header[:], from.IP[:]):], from.Scope)
	size := len(header) + len(packet.Payload)
	c := verbs.Completion{Bytes: uint32(size), Flags: verbs.HasRouting, Source: uint64(packet.QP)}
	switch {
	case size > w.size:
		// The QP carries on, or any sender could end it.
		c.Status = verbs.StatusLocalLength
	case !q.writable(w) || !scatter(header[:], w.segments, 0) || !scatter(packet.Payload, w.segments, len(header)):
		c.Status = verbs.StatusLocalProtection
		defer q.flush()
	}
	q.completeReceive(w, c, packet.Kind == ud.SolicitedData)
	return c.Status == verbs.StatusOK
}

func (*domain) Sender(c verbs.Completion, header []byte, _ int) (verbs.Peer, error) {
	if c.Flags&verbs.HasRouting == 0 || len(header) < verbs.DatagramHeaderSize {
		return verbs.Peer{}, invalid("only a received datagram, with its %d-byte header, has a sender", verbs.DatagramHeaderSize)
	}
	return verbs.Peer{IP: sock.Scoped([16]byte(header), binary.BigEndian.Uint32(header[16:])), QP: uint32(c.Source)}, nil
}

type address struct {
	sock.Far
	// domain is nil once the address is closed.
	domain *domain
	// These are set for a group.
	group   netip.Addr
	carrier sock.Far
}

func (d *domain) CreateAddress(peer verbs.Peer, result func(verbs.Address, error)) {
	result(d.createAddress(peer))
}

func (d *domain) createAddress(peer verbs.Peer) (verbs.Address, error) {
	scope, err := sock.Scope(peer.IP)
	if err != nil {
		return nil, err
	}
	a := &address{Far: sock.Far{IP: peer.IP.As16(), Scope: scope, Port: uint16(peer.QP)}, domain: d}
	if peer.IP.IsMulticast() {
		a.Port, a.group = groupPort, peer.IP.Unmap()
		a.carrier = sock.Far{IP: carrierOf(a.group).As16(), Port: groupPort}
	}
	if !peer.IP.IsValid() || a.Port == 0 {
		return nil, invalid("peer %v with QP %d names no endpoint", peer.IP, peer.QP)
	}
	d.users++
	return a, nil
}

func (a *address) Close() error {
	if a.domain != nil {
		a.domain.users--
		a.domain = nil
	}
	return nil
}
