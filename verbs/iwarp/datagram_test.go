//go:build linux

package iwarp_test

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/ud"
)

func (n *node) endpoint(addr netip.AddrPort) *end { return n.equip(n.bound(verbs.Datagram, addr)) }

func (e *end) addressOf(to *end) verbs.Address {
	peer := verbs.Peer{IP: to.path(to.id).Local.Addr(), QP: to.qp.Number()}
	return getResult(e.node, func(result func(verbs.Address, error)) { e.pd.CreateAddress(peer, result) })
}

// rawUDP is a plain socket on loopback.
type rawUDP struct {
	t *testing.T
	*net.UDPConn
}

func newRawUDP(t *testing.T) rawUDP {
	c, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(localhost))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close() })
	_ = c.SetDeadline(time.Now().Add(patience))
	return rawUDP{t, c}
}

func (u rawUDP) addr() netip.AddrPort { return u.LocalAddr().(*net.UDPAddr).AddrPort() }

func (u rawUDP) say(to netip.AddrPort, packets ...[]byte) {
	for _, b := range packets {
		_, err := u.WriteToUDPAddrPort(b, to)
		if err != nil {
			u.t.Fatal(err)
		}
	}
}

func (u rawUDP) hear() (ud.Packet, netip.AddrPort) {
	b := make([]byte, 2048)
	n, from, err := u.ReadFromUDPAddrPort(b)
	packet, ok := ud.Parse(b[:n])
	if !ok {
		u.t.Fatalf("got %x and %v", b[:n], err)
	}
	return packet, from
}

func TestBadDatagramsAreCountedAndTakeNoReceive(t *testing.T) {
	e, u := newNode(t, iwarp.Provider{}).endpoint(localhost), newRawUDP(t)
	e.receiveInto(e.register(make([]byte, 4096), verbs.LocalWrite).all())
	data := func(size int) []byte { return ud.Packet{QP: uint32(u.addr().Port()), Payload: noise(size)}.Append(nil) }
	u.say(e.path(e.id).Local, nil, junk, with(data(1), 2, 2), data(1025), data(3000), ud.Packet{}.Append(nil), data(1024))
	c := e.completion(verbs.StatusOK)
	if c.Bytes != verbs.DatagramHeaderSize+1024 {
		t.Errorf("received %d bytes", c.Bytes)
	}
	drops := get(e.node, func() (uint64, error) { return e.qp.(verbs.DropCounter).Drops(), nil })
	if drops != 6 {
		t.Errorf("counted %d drops, want 6", drops)
	}
}

func TestRepeatedRequestIsReportedOnceAndAnsweredAgain(t *testing.T) {
	n, u := newNode(t, iwarp.Provider{}), newRawUDP(t)
	listener := n.bound(verbs.Datagram, localhost)
	n.startListening(listener, 1)
	addr, request := n.path(listener).Local, ud.Packet{Kind: ud.Request, Token: 7}.Append(nil)
	u.say(addr, request, request)
	id := n.expect(verbs.EventConnectRequest).ID
	n.do(func() error { return id.Accept(verbs.ConnParams{DatagramQP: 42}) })
	u.say(addr, request)
	for range 2 {
		answer, _ := u.hear()
		if answer.Kind != ud.Accept || answer.QP != 42 || answer.Token != 7 {
			t.Errorf("got %+v", answer)
		}
	}
	if len(n.events) > 0 {
		t.Error("the request was reported twice")
	}
}

func TestUnansweredRequestIsRepeatedAndAStrayAnswerIgnored(t *testing.T) {
	n, u := newNode(t, iwarp.Provider{}), newRawUDP(t)
	id := n.resolved(verbs.Datagram, u.addr())
	n.do(func() error { return id.Connect(verbs.ConnParams{}) })
	u.hear()
	request, from := u.hear()
	u.say(from, ud.Packet{Kind: ud.Reject, Token: request.Token + 1}.Append(nil), ud.Packet{Kind: ud.Accept, QP: 42, Token: request.Token}.Append(nil))
	peer := n.expect(verbs.EventEstablished).Peer
	if peer != (verbs.Peer{IP: localhost.Addr(), QP: 42}) {
		t.Errorf("got %+v", peer)
	}
}

func TestRequestToAnEndpointThatDoesNotListenIsRefused(t *testing.T) {
	n := newNode(t, iwarp.Provider{})
	id := n.resolved(verbs.Datagram, n.path(n.endpoint(localhost).id).Local)
	n.do(func() error { return id.Connect(verbs.ConnParams{}) })
	err := n.expect(verbs.EventRejected).Err()
	if !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("got %v", err)
	}
}
