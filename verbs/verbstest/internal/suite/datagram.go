package suite

import (
	"net/netip"

	"github.com/rdmareactor/rdmareactor/verbs"
)

var datagramCases = []Case{
	{"ReplyReachesTheSender", withDatagrams(replyReachesTheSender)},
	{"CarriesOneMTUAndNoMore", withDatagrams(carriesOneMTU)},
	{"DroppedWithoutAReceive", withDatagrams(droppedWithoutAReceive)},
	{"RefusedLookUpFails", withDatagrams(refusedLookUpFails)},
	{"HasItsOwnPorts", withDatagrams(hasItsOwnPorts)},
	{"GroupReachesItsMembers", withDatagrams(groupReachesItsMembers)},
}

const header = verbs.DatagramHeaderSize

// datagramEndpoint returns nil if the device rightly has no datagrams. That can
// show at any step, since an ID has no device at first.
func (n *node) datagramEndpoint() *endpoint {
	n.w.Helper()
	var e *endpoint
	id, err := attempt(n, func() (verbs.ID, error) { return n.stack.NewID(verbs.Datagram) })
	if err == nil {
		e = n.ownID(id)
		err = n.try(func() error { return id.Bind(n.w.anyPort()) })
	}
	if err == nil {
		err = e.tryCreateQP(shape{})
	}
	if !n.w.supported("Datagrams", n.w.can.Datagrams, err) {
		return nil
	}
	return e
}

func withDatagrams(check func(w *world, client, server *endpoint)) func(*world) {
	return func(w *world) {
		server := w.server.datagramEndpoint()
		if server != nil {
			check(w, w.client.datagramEndpoint(), server.listen())
		}
	}
}

func (w *world) ask(server *endpoint) (asker, request *endpoint) {
	w.Helper()
	asker = w.client.newID(verbs.Datagram).resolve(server.path().Local).connect(verbs.ConnParams{PrivateData: pattern(9, 1)})
	request, event := server.request()
	w.wantPrivateData("the look-up", event.PrivateData, pattern(9, 1))
	return asker, request
}

// lookUp gives the client an address for the server.
func (w *world) lookUp(server *endpoint) verbs.Address {
	w.Helper()
	asker, request := w.ask(server)
	request.closeDuring(func() error {
		return request.id.Accept(verbs.ConnParams{PrivateData: pattern(5, 2), DatagramQP: server.number})
	})
	answer := asker.expect(verbs.EventEstablished)
	w.wantPrivateData("the answer", answer.PrivateData, pattern(5, 2))
	w.require(answer.Peer.QP == server.number, "the answer names QP %d, want %d", answer.Peer.QP, server.number)
	asker.close()
	return w.client.address(answer.Peer)
}

func (n *node) address(peer verbs.Peer) verbs.Address {
	n.w.Helper()
	address := getResult(n, "CreateAddress", func(result func(verbs.Address, error)) { n.pd.CreateAddress(peer, result) })
	n.own(stageMemory, "Address.Close", func(done func(error)) { done(address.Close()) })
	return address
}

func (e *endpoint) datagram(to verbs.Address, payload []byte) verbs.SendRequest {
	e.w.Helper()
	r := send(1, e.n.register(payload, 0).whole())
	r.To = to
	return r
}

// inbox posts one receive with room for more than any datagram.
func (e *endpoint) inbox() *region {
	e.w.Helper()
	sink := e.n.blank(header + e.path().MTU + 64)
	e.receive(1, sink.whole())
	return sink
}

// receivesDatagram checks the next datagram, and returns its sender.
func (e *endpoint) receivesDatagram(inbox *region, payload []byte) verbs.Peer {
	e.w.Helper()
	c := e.received(1, header+len(payload))
	got, port := inbox.contents(), e.path().Port
	e.w.wantBytes("the datagram", got[header:c.Bytes], payload)
	return get(e.n, "Sender", func() (verbs.Peer, error) { return e.n.pd.Sender(c, got[:header], port) })
}

func replyReachesTheSender(w *world, client, server *endpoint) {
	to := w.lookUp(server)
	var senders [2]verbs.Peer
	for i := range senders {
		inbox := server.inbox()
		client.perform(client.datagram(to, pattern(30+i, i)))
		senders[i] = server.receivesDatagram(inbox, pattern(30+i, i))
	}
	w.require(senders[0] == senders[1], "one sender is both %+v and %+v", senders[0], senders[1])
	w.require(senders[0].QP == client.number, "the sender is QP %d, want %d", senders[0].QP, client.number)
	w.require(w.info.Transport == verbs.InfiniBand || senders[0].IP == w.Addr, "the sender is at %v, want %v", senders[0].IP, w.Addr)
	inbox := client.inbox()
	server.perform(server.datagram(w.server.address(senders[0]), pattern(7, 3)))
	client.receivesDatagram(inbox, pattern(7, 3))
}

func carriesOneMTU(w *world, client, server *endpoint) {
	to, mtu := w.lookUp(server), client.path().MTU
	w.require(mtu > 0, "a bound endpoint has no MTU")
	inbox := server.inbox()
	client.perform(client.datagram(to, pattern(mtu, 1)))
	server.receivesDatagram(inbox, pattern(mtu, 1))

	// A device may refuse the larger one, fail it or claim to have sent it.
	server.inbox()
	taken, _ := client.offer(client.datagram(to, pattern(mtu+1, 1)))
	if taken == 1 {
		client.sends.next()
	}
	server.receives.staysEmpty()
}

func droppedWithoutAReceive(w *world, client, server *endpoint) {
	to := w.lookUp(server)
	client.perform(client.datagram(to, pattern(10, 1)))
	counter, ok := server.qp.(verbs.DropCounter)
	if ok {
		w.server.await("the drop to be counted", func() bool { return counter.Drops() == 1 })
	} else {
		// Nothing else tells when the datagram has arrived.
		for range 8 {
			w.server.pause()
		}
	}
	inbox := server.inbox()
	client.perform(client.datagram(to, pattern(20, 2)))
	server.receivesDatagram(inbox, pattern(20, 2))
}

func refusedLookUpFails(w *world, _, server *endpoint) {
	asker, request := w.ask(server)
	request.closeDuring(func() error { return request.id.Reject(nil) })
	asker.expect(dialFailures...)
}

func hasItsOwnPorts(w *world, _, _ *endpoint) {
	w.server.newID(verbs.Datagram).bind(w.listen().path().Local)
}

func groupReachesItsMembers(w *world, client, server *endpoint) {
	// The scope is local, and the port keeps suites that run at once apart.
	port := server.path().Local.Port()
	group := netip.AddrFrom4([4]byte{239, 255, byte(port >> 8), byte(port)})
	if w.Addr.Is6() {
		group = netip.AddrFrom16([16]byte{0: 0xff, 1: 0x12, 14: byte(port >> 8), 15: byte(port)})
	}
	members := []*endpoint{client, w.server.datagramEndpoint(), w.server.datagramEndpoint()}
	var to verbs.Address
	for _, e := range members {
		if !w.supported("Join", w.can.Multicast, e.n.try(func() error { return e.id.Join(group) })) {
			return
		}
		joined := e.expect(verbs.EventMulticastJoin)
		w.require(joined.Group == group, "joined %v, but the event names %v", group, joined.Group)
		if e == client {
			to = w.client.address(joined.Peer)
		}
	}
	leaver, stayer := members[1], members[2]
	server.inbox()
	first, second := leaver.inbox(), stayer.inbox()
	client.perform(client.datagram(to, pattern(12, 1)))
	leaver.receivesDatagram(first, pattern(12, 1))
	stayer.receivesDatagram(second, pattern(12, 1))

	w.server.must("Leave", func() error { return leaver.id.Leave(group) })
	w.server.pause()
	leaver.inbox()
	second = stayer.inbox()
	client.perform(client.datagram(to, pattern(13, 2)))
	stayer.receivesDatagram(second, pattern(13, 2))
	leaver.receives.staysEmpty()
	server.receives.staysEmpty()
	// The other two leave by being closed.
}
