package suite

import (
	"errors"
	"net/netip"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

var connectCases = []Case{
	{"PathsMirrorEachOther", pathsMirrorEachOther},
	{"CarriesPrivateData", func(w *world) { carriesPrivateData(w, 5, 7) }},
	{"CarriesMostPrivateData", func(w *world) { carriesPrivateData(w, w.limits.ConnectData, w.limits.AcceptData) }},
	{"RefusesTooMuchPrivateData", refusesTooMuchPrivateData},
	{"RejectDataSurvivesClose", rejectDataSurvivesClose},
	{"NoListenerRefuses", func(w *world) { w.refused(w.server.newID(verbs.Reliable).bind(w.anyPort()).path().Local) }},
	{"PortInUse", portInUse},
	{"ForeignAddress", foreignAddress},
	{"WildcardListener", wildcardListener},
	{"ManyRequestsAtOnce", manyRequestsAtOnce},
	{"NegotiatesReadDepths", negotiatesReadDepths},
	{"ClampsReadDepths", clampsReadDepths},
	{"QueryFollowsTheQP", queryFollowsTheQP},
	{"ReceivesPostedBeforeAccept", receivesPostedBeforeAccept},
	{"RequestMovesBetweenLoops", requestMovesBetweenLoops},
	{"DiscardedTicketRefuses", discardedTicketRefuses},
}

func pathsMirrorEachOther(w *world) {
	listener := w.listen()
	addr := listener.path().Local
	w.require(addr.Addr() == w.Addr && addr.Port() != 0, "bound to %v and got %v", w.anyPort(), addr)
	client := w.client.newID(verbs.Reliable)
	w.require(client.path().Device == nil, "a new ID has a device")
	client.resolveAddr(netip.Addr{}, addr)
	client.resolveRoute()
	client.createQP(shape{}).connect(terms(nil))
	server, _ := listener.request()
	w.require(server.path().Device == w.server.device, "a request does not name its stack's Device value")
	w.establish(client, server.createQP(shape{}), terms(nil))

	near, far := client.path(), server.path()
	w.require(near.Remote == addr && far.Local == addr, "dialled %v, but the paths are %+v and %+v", addr, near, far)
	// A kernel iWARP device reserves one port and may then dial from another.
	w.require(near.Local.Addr() == far.Remote.Addr() && near.Local.Port() != 0 && far.Remote.Port() != 0,
		"the client is at %v, and the server sees %v", near.Local, far.Remote)
	w.require(min(near.Port, far.Port, near.MTU, far.MTU) > 0, "port or MTU missing: %+v and %+v", near, far)
	w.works(client, server)
}

func carriesPrivateData(w *world, out, back int) {
	listener := w.listen()
	client := w.dialler(listener.path().Local).connect(terms(pattern(out, 1)))
	server, request := listener.request()
	answer := w.establish(client, server.createQP(shape{}), terms(pattern(back, 2)))
	// Later traffic must not overwrite what the events gave away.
	w.works(client, server)
	w.wantPrivateData("the request", request.PrivateData, pattern(out, 1))
	w.wantPrivateData("the answer", answer.PrivateData, pattern(back, 2))
}

func refusesTooMuchPrivateData(w *world) {
	listener := w.listen()
	client := w.dialler(listener.path().Local)
	err := w.client.try(func() error { return client.id.Connect(terms(pattern(w.limits.ConnectData+1, 0))) })
	w.wantError("Connect", err, verbs.ErrPrivateDataSize)
	client.connect(terms(nil))
	server, _ := listener.request()
	server.createQP(shape{})
	err = w.server.try(func() error { return server.id.Reject(pattern(w.limits.RejectData+1, 0)) })
	w.wantError("Reject", err, verbs.ErrPrivateDataSize)
	err = w.server.try(func() error { return server.id.Accept(terms(pattern(w.limits.AcceptData+1, 0))) })
	w.wantError("Accept", err, verbs.ErrPrivateDataSize)
	w.establish(client, server, terms(nil))
}

func rejectDataSurvivesClose(w *world) {
	for _, size := range []int{0, 3, w.limits.RejectData} {
		client, server := w.pending()
		server.closeDuring(func() error {
			data := pattern(size, 3)
			defer clear(data)
			return server.id.Reject(data)
		})
		event := client.expect(verbs.EventRejected)
		w.require(event.Status == verbs.RejectByPeer || event.Status == -linuxECONNRESET, "a refusal came as %v", event.Err())
		w.wantPrivateData("the refusal", event.PrivateData, pattern(size, 3))
	}
}

// Statuses hold Linux's numbers on every system.
const (
	linuxECONNRESET   = 104
	linuxECONNREFUSED = 111
)

func (w *world) refused(addr netip.AddrPort) {
	w.Helper()
	event := w.dialler(addr).connect(terms(nil)).expect(verbs.EventRejected)
	w.require(event.Status == verbs.RejectNoListener || event.Status == -linuxECONNREFUSED, "a dial to no listener ended with %v", event.Err())
	w.wantError("a dial to no listener", event.Err(), syscall.ECONNREFUSED)
}

func portInUse(w *world) {
	addr := w.listen().path().Local
	for _, taken := range []netip.Addr{w.Addr, w.wildcard()} {
		second := w.client.newID(verbs.Reliable)
		err := w.client.try(func() error { return second.id.Bind(netip.AddrPortFrom(taken, addr.Port())) })
		w.wantError("Bind to "+taken.String()+" and a listener's port", err, syscall.EADDRINUSE)
	}
}

func foreignAddress(w *world) {
	e := w.server.newID(verbs.Reliable)
	// RFC 5737 keeps the address for documentation, and binding sends nothing.
	err := w.server.try(func() error { return e.id.Bind(netip.MustParseAddrPort("203.0.113.251:0")) })
	w.require(errors.Is(err, syscall.EADDRNOTAVAIL) || errors.Is(err, syscall.ENODEV), "Bind to a foreign address: %v", err)
}

func (w *world) wildcard() netip.Addr {
	if w.Addr.Is4() {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

func wildcardListener(w *world) {
	for _, wildcard := range []netip.Addr{w.wildcard(), netip.IPv6Unspecified()} {
		listener := w.server.newID(verbs.Reliable).bind(netip.AddrPortFrom(wildcard, 0)).listen()
		addr := netip.AddrPortFrom(w.Addr, listener.path().Local.Port())
		client := w.dialler(addr).connect(terms(nil))
		server, _ := listener.request()
		path := server.path()
		w.require(path.Local == addr && path.Remote.Addr() == w.Addr, "a request to %v, hasEvent on %v, has the path %+v", addr, wildcard, path)
		w.establish(client, server.createQP(shape{}), terms(nil))
		listener.close()
	}
}

func manyRequestsAtOnce(w *world) {
	listener := w.listen()
	var clients, servers [6]*endpoint
	for i := range clients {
		clients[i] = w.dialler(listener.path().Local).connect(terms([]byte{byte(i)}))
	}
	for range servers {
		server, request := listener.request()
		data := request.PrivateData
		w.require(len(data) > 0 && int(data[0]) < len(servers) && servers[data[0]] == nil, "unexpected request with data %x", data)
		servers[data[0]] = server.createQP(shape{})
	}
	for i := len(servers) - 1; i >= 0; i-- {
		w.establish(clients[i], servers[i], terms(nil))
		w.carries(clients[i], servers[i], 1+i)
	}
}

func negotiatesReadDepths(w *world) {
	// Powers of two, because devices round up to them.
	out, in := min(4, w.limits.InitiatorDepth, w.limits.ResponderResources), min(2, w.limits.InitiatorDepth, w.limits.ResponderResources)
	listener, p := w.listen(), terms(nil)
	p.InitiatorDepth, p.ResponderResources = out, in
	client := w.dialler(listener.path().Local).connect(p)
	server, request := listener.request()
	same := func(what string, gotOut, gotIn, wantOut, wantIn int) {
		w.require(gotOut == wantOut && gotIn == wantIn, "%s has depths %d out and %d in, want %d and %d", what, gotOut, gotIn, wantOut, wantIn)
	}
	p.InitiatorDepth, p.ResponderResources = in, out
	answer := w.establish(client, server.createQP(shape{}), p)
	if !w.FixedReadDepths {
		same("the request", request.InitiatorDepth, request.ResponderResources, in, out)
		same("the answer", answer.InitiatorDepth, answer.ResponderResources, out, in)
	}
	near, far := client.query(), server.query()
	same("the client's QP", near.InitiatorDepth, near.ResponderResources, out, in)
	same("the server's QP", far.InitiatorDepth, far.ResponderResources, in, out)
}

func clampsReadDepths(w *world) {
	p := terms(nil)
	p.InitiatorDepth, p.ResponderResources = 1<<20, 1<<20
	client, server := w.pairOf(shape{}, shape{}, p)
	for _, s := range []verbs.QPStatus{client.query(), server.query()} {
		w.require(min(s.InitiatorDepth, s.ResponderResources) > 0 && s.InitiatorDepth <= w.limits.InitiatorDepth &&
			s.ResponderResources <= w.limits.ResponderResources, "the depths in %+v do not fit %+v", s, w.limits)
	}
}

func queryFollowsTheQP(w *world) {
	options := verbs.IDOptions{TypeOfService: 32, ACKTimeout: 18}
	listener, client, p := w.listen(), w.client.newID(verbs.Reliable), terms(nil)
	p.RetryCount, p.RNRRetryCount = 5, 6
	client.resolveAddr(w.Addr, listener.path().Local)
	w.client.must("SetOptions", func() error { return client.id.SetOptions(options) })
	client.resolveRoute()
	state := client.createQP(shape{}).query().State
	w.require(state == verbs.QPInit, "a new QP is in state %d", state)
	client.connect(p)
	server, _ := listener.request()
	w.server.must("SetOptions", func() error { return server.id.SetOptions(options) })
	w.establish(client, server.createQP(shape{}), p)
	for _, e := range []*endpoint{client, server} {
		s := e.query()
		w.require(s.State == verbs.QPReady, "%s: a connected QP is in state %d", e.n.name, s.State)
		if w.info.Transport != verbs.IWARP {
			w.require(s.ACKTimeout == options.ACKTimeout && s.RetryCount == p.RetryCount, "%s: the settings in force are %+v", e.n.name, s)
		}
		// Timer code 0 is the longest, 655 ms, and code 20 is 10 ms.
		w.require(!w.can.RNRRetry || s.RNRRetryCount == p.RNRRetryCount && s.RNRTimer > 0 && s.RNRTimer <= 20,
			"%s: want 6 RNR retries and a short timer, got %+v", e.n.name, s)
	}
	w.client.mustCall("Fail", client.qp.Fail)
	state = client.query().State
	w.require(state == verbs.QPFailed, "a failed QP is in state %d", state)
}

func receivesPostedBeforeAccept(w *world) {
	client, server := w.pending()
	sink := server.createQP(shape{}).receiveSlots(1)
	requests, source := w.client.slotSends(1)
	server.accept(terms(nil))
	client.expect(verbs.EventEstablished)
	client.perform(requests[0])
	server.received(0, slot)
	early, ok := server.id.(verbs.EarlyReceiver)
	if ok {
		w.server.do(early.NoteEarlyReceive)
	}
	server.expect(verbs.EventEstablished)
	w.server.never("second ESTABLISHED", func() bool { return server.hasEvent(verbs.EventEstablished) })
	w.wantBytes("the first message", sink.contents(), source.mem)
}

func (e *endpoint) detach() verbs.Ticket {
	e.w.Helper()
	ticket := get(e.n, "Detach", func() (verbs.Ticket, error) {
		ticket, err := e.id.Detach()
		e.n.gone[e.id] = err == nil
		return ticket, err
	})
	e.closed = true
	return ticket
}

func requestMovesBetweenLoops(w *world) {
	other := w.open("other")
	client, request := w.pending()
	before := request.path()
	ticket := request.detach()
	// The request must not depend on the stack that first hasEvent it.
	w.server.closeAll()
	server := other.ownID(get(other, "Adopt", func() (verbs.ID, error) { return other.stack.Adopt(ticket) }))
	after := server.path()
	w.require(after.Device == other.device && after.Local == before.Local && after.Remote == before.Remote,
		"the path %+v became %+v, which must have the new stack's device", before, after)
	w.establish(client, server.createQP(shape{}), terms(nil))
	w.works(client, server)
	_, err := attempt(other, server.id.Detach)
	w.require(err != nil, "detached an established ID")
	w.client.must("Disconnect", client.id.Disconnect)
	server.expect(verbs.EventDisconnected)
}

func discardedTicketRefuses(w *world) {
	client, request := w.pending()
	request.detach().Discard()
	client.expect(dialFailures...)
}
