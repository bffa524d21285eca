package datagram

import (
	"fmt"
	"net/netip"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// Peer is a destination: another endpoint, or a group. It holds no resource, and
// serves the endpoint that it came from. Peers are comparable, and all datagrams
// of one sender have the same one.
//
// An endpoint that restarts or gets its device back becomes a new Peer. What is
// sent to the old one is lost, and no error says so.
type Peer struct {
	// route has only its IP set for a group, whose route can change with each rejoin.
	route verbs.Peer
	// onRDMASide marks a peer that is reached by RDMA, on a reactor with two providers.
	onRDMASide bool
}

// IP returns the address of the peer or group. For a sender on InfiniBand it is
// the GID, or fe80::LID within a subnet.
func (p Peer) IP() netip.Addr { return p.route.IP }

// QP returns the number that tells apart the endpoints at one address, or 0 for a
// group. Datagrams do not carry the sender's port.
func (p Peer) QP() uint32 { return p.route.QP }

func (p Peer) String() string {
	if p.isGroup() {
		return p.IP().String()
	}
	return fmt.Sprintf("%v QP %d", p.IP(), p.QP())
}

func (p Peer) isGroup() bool { return p.route.QP == 0 && p.route.IP.IsMulticast() }

// Message is a received datagram. It does not tell whether it came through a
// group, or which.
type Message struct {
	bytes []byte
	from  Peer
}

// Bytes returns the payload, which is valid only until OnMessage returns.
func (m Message) Bytes() []byte { return m.bytes }

// From returns the sender, also for a datagram that came through a group. Send to
// it to reply.
func (m Message) From() Peer { return m.from }
