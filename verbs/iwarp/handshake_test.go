//go:build linux

package iwarp_test

import (
	"errors"
	"net"
	"reflect"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/mpa"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/rdmap"
)

func changed(change func(*mpa.Handshake)) mpa.Handshake {
	h := enhanced
	change(&h)
	return h
}

var (
	writeRTR     = changed(func(h *mpa.Handshake) { h.PeerToPeer, h.WriteRTR = true, true })
	readRTR      = changed(func(h *mpa.Handshake) { h.PeerToPeer, h.ReadRTR = true, true })
	sendRTR      = changed(func(h *mpa.Handshake) { h.PeerToPeer, h.SendRTR = true, true })
	withCRC      = changed(func(h *mpa.Handshake) { h.CRC = true })
	withMarkers  = changed(func(h *mpa.Handshake) { h.Markers = true })
	inlineSend   = verbs.SendRequest{Flags: verbs.Inline, Segments: []verbs.Segment{{Bytes: junk}}}
	plainRequest = mpa.Handshake{Revision: 1}
)

func sameTerms(t *testing.T, got, want mpa.Handshake) {
	t.Helper()
	got.PrivateData = nil
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestResponderMirrorsTheRequestAndWaitsForTheFirstFrame(t *testing.T) {
	for name, h := range map[string]mpa.Handshake{
		"revision1": plainRequest, "revision2": {Revision: 2}, "enhanced": enhanced, "CRC": withCRC,
		"WriteRTR": writeRTR, "ReadRTR": readRTR, "SendRTR": sendRTR,
	} {
		t.Run(name, func(t *testing.T) {
			p, e, reply := request(newNode(t, iwarp.Provider{}), h)
			sameTerms(t, reply, h)
			m := e.register(make([]byte, 4), verbs.LocalWrite)
			e.receiveInto(m.all())
			e.post(inlineSend)
			// The turn that took the post has ended once this returns.
			e.path(e.id)
			n := get(e.node, func() (int, error) { return e.cq.Poll(make([]verbs.Completion, 1)) })
			if n > 0 {
				t.Fatal("the responder sent first")
			}
			msn := uint32(1)
			switch {
			case h.ReadRTR:
				p.say(p.read(1, 0, 0, 0))
				p.nextIs(rdmap.OpReadResponse)
			case h.SendRTR:
				p.say(p.send(1, nil))
				msn++
			default:
				p.say(p.frame(emptyWrite, nil))
			}
			e.expect(verbs.EventEstablished)
			p.nextIs(rdmap.OpSend)
			e.completion(verbs.StatusOK)
			p.say(p.send(msn, junk))
			c := e.completion(verbs.StatusOK)
			if c.Bytes != 4 || string(m.bytes) != "junk" {
				t.Errorf("received %d bytes, %q", c.Bytes, m.bytes)
			}
		})
	}
}

func TestResponderSendsFirstAfterTheGrace(t *testing.T) {
	p, e, _ := request(newNode(t, iwarp.Provider{SendFirstAfter: time.Millisecond}), enhanced)
	e.post(inlineSend)
	p.nextIs(rdmap.OpSend)
}

func TestInitiatorAsksForItsOptions(t *testing.T) {
	for options, want := range map[iwarp.Provider]mpa.Handshake{
		{}: enhanced, {Revision1: true}: plainRequest, {PeerToPeer: true}: writeRTR, {CRC: true}: withCRC,
	} {
		p, e, got := acceptRaw(newNode(t, options))
		sameTerms(t, got, want)
		p.crc = want.CRC
		e.receiveInto(nil)
		// siw may send right behind its reply.
		p.say(want.Append(nil, mpa.Reply), p.send(1, nil))
		e.expect(verbs.EventEstablished)
		e.completion(verbs.StatusOK)
		e.post(inlineSend)
		p.nextIs(rdmap.OpWrite)
		p.nextIs(rdmap.OpSend)
	}
}

func TestImpossibleOptionsAreNamed(t *testing.T) {
	for name, options := range map[string]iwarp.Provider{
		"PeerToPeer": {PeerToPeer: true, Revision1: true}, "SendFirstAfter": {SendFirstAfter: -time.Second},
	} {
		_, err := options.Open(nil, nil)
		if !errors.Is(err, syscall.EINVAL) || !strings.Contains(err.Error(), name) {
			t.Errorf("%+v gives %v", options, err)
		}
	}
}

func TestInitiatorRepeatsItsEmptyWrite(t *testing.T) {
	p, _, _ := acceptRaw(newNode(t, iwarp.Provider{}))
	p.say(enhanced.Append(nil, mpa.Reply))
	p.nextIs(rdmap.OpWrite)
	_, payload := p.nextIs(rdmap.OpWrite)
	if len(payload) > 0 {
		t.Errorf("the repeated Write carries %x", payload)
	}
}

func TestInitiatorTerminatesOverImpossibleTerms(t *testing.T) {
	for fault, reply := range map[rdmap.Fault]mpa.Handshake{
		rdmap.IRDTooLow: changed(func(h *mpa.Handshake) { h.ORD = 5 }), rdmap.NoMatchRTR: sendRTR,
	} {
		p, e, _ := acceptRaw(newNode(t, iwarp.Provider{PeerToPeer: true}))
		p.say(reply.Append(nil, mpa.Reply))
		p.expectTerminate(e, verbs.EventConnectError, fault)
	}
}

func TestInitiatorGivesUpOnAnUnusableReply(t *testing.T) {
	for cause, reply := range map[error][]byte{
		mpa.ErrMalformed: []byte("HTTP/1.1 400"), errors.ErrUnsupported: withMarkers.Append(nil, mpa.Reply),
	} {
		p, e, _ := acceptRaw(newNode(t, iwarp.Provider{}))
		p.say(reply)
		err := e.expect(verbs.EventConnectError).Err()
		if !errors.Is(err, cause) {
			t.Errorf("got %v, want %v", err, cause)
		}
		p.expectClose()
	}
}

func TestInitiatorSuggestsWhyThereWasNoReply(t *testing.T) {
	for _, c := range []struct{ reply, want string }{
		{"SSH-2.0-", "another kind of server"}, {"", "another kind of server"}, {"", "PeerToPeer or Revision1"},
	} {
		p, e, _ := acceptRaw(newNode(t, iwarp.Provider{}))
		p.say([]byte(c.reply))
		p.Close()
		err := await(t, e.events, "the dial's end").Err()
		if !strings.Contains(err.Error(), c.want) {
			t.Errorf("after %q the error %q lacks %q", c.reply, err, c.want)
		}
	}
}

func (n *node) expectBadClient(p *peer, cause error) {
	n.t.Helper()
	e := n.expect(verbs.EventConnectError)
	op, ok := errors.AsType[*net.OpError](e.Cause)
	if !ok || op.Addr.String() != p.LocalAddr().String() || !errors.Is(op, cause) || n.path(e.ID).Local.String() != p.RemoteAddr().String() {
		n.t.Errorf("got %v, want %v from %v on the listener", e.Cause, cause, p.LocalAddr())
	}
}

func TestListenerDropsGarbageAndRejectsMarkers(t *testing.T) {
	n := newNode(t, iwarp.Provider{})
	addr := n.listen(8)
	for _, garbage := range [][]byte{
		[]byte("GET /"), with(enhanced.Append(nil, mpa.Request), 17, 3), with(enhanced.Append(nil, mpa.Request), 18, 3),
		append(enhanced.Append(nil, mpa.Request), junk...),
	} {
		p := dialRaw(t, addr)
		p.say(garbage)
		p.expectClose()
		n.expectBadClient(p, mpa.ErrMalformed)
	}
	p := dialRaw(t, addr)
	p.say(withMarkers.Append(nil, mpa.Request))
	n.expectBadClient(p, errors.ErrUnsupported)
	if !p.handshake(mpa.Reply).Reject || len(n.events) > 0 {
		t.Error("a bad request was let in")
	}
}

func TestSilentSocketsDoNotLockOutADialler(t *testing.T) {
	n := newNode(t, iwarp.Provider{})
	addr := n.listen(2)
	oldest, slow := dialRaw(t, addr), dialRaw(t, addr)
	dialRaw(t, addr)
	oldest.expectClose()
	n.expectBadClient(oldest, syscall.ETIMEDOUT)
	for _, b := range enhanced.Append(nil, mpa.Request) {
		slow.say([]byte{b})
		n.do(func() error { return nil })
	}
	n.expect(verbs.EventConnectRequest)
}

func TestListenerWithoutDescriptorsRefusesAndRecovers(t *testing.T) {
	client, server := pair(t, iwarp.Provider{})
	addr := server.listen(8)
	newcomer := client.newID(verbs.Reliable)
	client.do(func() error {
		return errors.Join(newcomer.Bind(localhost), newcomer.ResolveAddr(addr.Addr(), addr), newcomer.ResolveRoute())
	})
	client.expect(verbs.EventAddrResolved)
	client.expect(verbs.EventRouteResolved)
	client.equip(newcomer)

	var limit unix.Rlimit
	free, err := unix.Dup(0)
	err = errors.Join(err, unix.Close(free), unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	if err != nil {
		t.Fatal(err)
	}
	restore := func() { _ = unix.Setrlimit(unix.RLIMIT_NOFILE, &limit) }
	defer restore()
	limitErr := unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: uint64(free), Max: limit.Max})
	if limitErr != nil {
		t.Fatal(limitErr)
	}
	client.do(func() error { return newcomer.Connect(someReads) })
	eventErr := client.expect(verbs.EventRejected).Err()
	if !errors.Is(eventErr, syscall.ECONNRESET) {
		t.Errorf("got %v", eventErr)
	}
	server.receiveInto(server.register(make([]byte, 4), verbs.LocalWrite).all())
	client.post(inlineSend)
	server.completion(verbs.StatusOK)

	restore()
	client.dial(addr, someReads)
	server.expect(verbs.EventConnectRequest)
}
