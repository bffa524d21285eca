//go:build linux

package iwarp_test

import (
	"bytes"
	"errors"
	"io"
	"math"
	"testing"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/rdmap"
)

// scene is a connection to a scripted peer, and 64 zero bytes to attack.
type scene struct {
	*peer
	e *end
	m memory
}

func (s scene) as(access verbs.Access) memory { return s.e.register(s.m.bytes, access) }

// foreignWindow is bound on another connection of the same PD.
func (s scene) foreignWindow() uint32 {
	_, other := connect(newNode(s.t, iwarp.Provider{}), s.e.node)
	return other.lend(s.m, verbs.RemoteRead|verbs.RemoteWrite)
}

func (s scene) invalidate(key uint32) []byte {
	s.e.receiveInto(nil)
	return s.frame(rdmap.Header{Op: rdmap.OpSendInvalidate, STag: key, MSN: 1, Last: true}, nil)
}

func (s scene) respond(size int, change func(*rdmap.Header)) []byte {
	h := s.awaitRead(s.e, s.m)
	change(&h)
	return s.frame(h, noise(size))
}

func with(b []byte, at int, value byte) []byte {
	b[at] = value
	return b
}

var junk = []byte("junk")

var violations = []struct {
	name   string
	fault  rdmap.Fault
	status verbs.Status
	attack func(scene) []byte
}{
	{"WriteWithWrongKey", rdmap.SinkSTag, 0, func(s scene) []byte { return s.write(s.m.RemoteKey()^1, s.m.Addr(), junk) }},
	{"WriteToLocalRegion", rdmap.SinkSTag, 0, func(s scene) []byte {
		m := s.as(verbs.LocalWrite)
		return s.write(m.LocalKey(), m.Addr(), junk)
	}},
	{"WritePastTheEnd", rdmap.SinkBounds, 0, func(s scene) []byte { return s.write(s.m.RemoteKey(), s.m.Addr()+61, junk) }},
	{"WriteBeforeTheStart", rdmap.SinkBounds, 0, func(s scene) []byte { return s.write(s.m.RemoteKey(), s.m.Addr()-1, junk) }},
	{"WriteThatWraps", rdmap.SinkWrap, 0, func(s scene) []byte { return s.write(s.m.RemoteKey(), math.MaxUint64-1, junk) }},
	{"WriteWithoutTheRight", rdmap.AccessRights, 0, func(s scene) []byte {
		m := s.as(verbs.RemoteRead)
		return s.write(m.RemoteKey(), m.Addr(), junk)
	}},
	{"WriteToForeignWindow", rdmap.SinkStream, 0, func(s scene) []byte { return s.write(s.foreignWindow(), s.m.Addr(), junk) }},
	{"ReadWithWrongKey", rdmap.SourceSTag, 0, func(s scene) []byte { return s.read(1, s.m.RemoteKey()^1, s.m.Addr(), 1) }},
	{"ReadPastTheEnd", rdmap.SourceBounds, 0, func(s scene) []byte { return s.read(1, s.m.RemoteKey(), s.m.Addr(), 65) }},
	{"ReadThatWraps", rdmap.SourceWrap, 0, func(s scene) []byte { return s.read(1, s.m.RemoteKey(), math.MaxUint64, 2) }},
	{"ReadWithoutTheRight", rdmap.AccessRights, 0, func(s scene) []byte {
		m := s.as(verbs.LocalWrite | verbs.RemoteWrite)
		return s.read(1, m.RemoteKey(), m.Addr(), 1)
	}},
	{"ReadOfForeignWindow", rdmap.SourceStream, 0, func(s scene) []byte { return s.read(1, s.foreignWindow(), s.m.Addr(), 1) }},
	{"ReadOutOfSequence", rdmap.BadMSN, 0, func(s scene) []byte { return s.read(2, 0, 0, 0) }},
	{"ShortReadRequest", rdmap.BadMessage, 0, func(s scene) []byte { return s.frame(rdmap.Header{Op: rdmap.OpReadRequest, MSN: 1, Last: true}, junk) }},
	{"TooManyReads", rdmap.StreamFailure, 0, func(s scene) (b []byte) {
		for msn := range uint32(5) {
			b = append(b, s.read(msn+1, 0, 0, 0)...)
		}
		return b
	}},
	{"UnrequestedResponse", rdmap.SinkSTag, 0, func(s scene) []byte { return with(s.write(s.m.RemoteKey(), s.m.Addr(), junk), 3, 0x42) }},
	{"ResponseWithOtherKey", rdmap.SinkSTag, verbs.StatusBadResponse, func(s scene) []byte { return s.respond(64, func(h *rdmap.Header) { h.STag = s.m.RemoteKey() }) }},
	{"ResponseAtOtherOffset", rdmap.SinkBounds, verbs.StatusBadResponse, func(s scene) []byte { return s.respond(64, func(h *rdmap.Header) { h.Offset++ }) }},
	{"LongResponse", rdmap.SinkBounds, verbs.StatusBadResponse, func(s scene) []byte { return s.respond(65, func(h *rdmap.Header) { h.Last = false }) }},
	{"ShortResponse", rdmap.SinkBounds, verbs.StatusBadResponse, func(s scene) []byte { return s.respond(63, func(*rdmap.Header) {}) }},
	{"NoReceive", rdmap.NoBuffer, 0, func(s scene) []byte { return s.send(1, junk) }},
	{"BeyondTheAllowance", rdmap.NoBuffer, verbs.StatusFlushed, func(s scene) []byte {
		s.e.receiveInto(s.m.all())
		s.e.do(func() error {
			s.e.qp.(verbs.ReceiveLimiter).AllowReceives(0)
			return nil
		})
		return s.send(1, junk)
	}},
	{"BeyondALoweredAllowance", rdmap.NoBuffer, verbs.StatusFlushed, func(s scene) []byte {
		s.e.receiveInto(s.m.all())
		limiter := s.e.qp.(verbs.ReceiveLimiter)
		s.e.do(func() error {
			limiter.AllowReceives(2)
			limiter.AllowReceives(-3)
			return nil
		})
		return s.send(1, junk)
	}},
	{"SendTooLong", rdmap.TooLong, verbs.StatusLocalLength, func(s scene) []byte {
		s.e.receiveInto(s.m.part(0, 3))
		return s.send(1, junk)
	}},
	{"SendToReadOnlyReceive", rdmap.LocalFailure, verbs.StatusLocalProtection, func(s scene) []byte {
		s.e.receiveInto(s.as(0).all())
		return s.send(1, junk)
	}},
	{"SendOutOfSequence", rdmap.BadMSN, 0, func(s scene) []byte { return s.send(2, junk) }},
	{"SendWithAGap", rdmap.BadOffset, 0, func(s scene) []byte { return with(s.send(1, junk), 19, 4) }},
	{"InvalidateRegion", rdmap.CannotInvalidate, verbs.StatusLocalAccess, func(s scene) []byte { return s.invalidate(s.m.RemoteKey()) }},
	{"InvalidateForeignWindow", rdmap.CannotInvalidate, verbs.StatusLocalAccess, func(s scene) []byte { return s.invalidate(s.foreignWindow()) }},
	{"UnknownQueue", rdmap.BadQueue, 0, func(s scene) []byte { return with(s.send(1, junk), 11, 3) }},
	{"SendOnReadQueue", rdmap.BadQueue, 0, func(s scene) []byte { return with(s.send(1, junk), 11, 1) }},
	{"UnknownOpcode", rdmap.BadOpcode, 0, func(s scene) []byte { return with(s.send(1, junk), 3, 0x48) }},
	{"UntaggedWrite", rdmap.BadOpcode, 0, func(s scene) []byte { return with(s.send(1, junk), 3, 0x40) }},
	{"RDMAPVersion", rdmap.BadVersion, 0, func(s scene) []byte { return with(s.send(1, junk), 3, 0x83) }},
	{"UntaggedDDPVersion", rdmap.UntaggedVersion, 0, func(s scene) []byte { return with(s.send(1, junk), 2, 0x42) }},
	{"TaggedDDPVersion", rdmap.TaggedVersion, 0, func(s scene) []byte { return with(s.write(0, 0, nil), 2, 0xC0) }},
	{"FrameShorterThanHeader", rdmap.BadMessage, 0, func(scene) []byte { return []byte{0, 2, 0x41, 0x43, 0, 0, 0, 0} }},
	{"BadCRC", rdmap.BadCRC, 0, func(s scene) []byte { return with(s.write(s.m.RemoteKey(), s.m.Addr(), junk), 16, 'J') }},
}

func TestViolationsTerminateAndTouchNoMemory(t *testing.T) {
	for _, v := range violations {
		t.Run(v.name, func(t *testing.T) {
			p, e := scripted(t, iwarp.Provider{CRC: v.fault == rdmap.BadCRC})
			guarded := make([]byte, 192)
			p.say(v.attack(scene{p, e, e.register(guarded[64:128], allRights)}))
			p.expectTerminate(e, verbs.EventDisconnected, v.fault)
			if v.status != verbs.StatusOK {
				e.completion(v.status)
			}
			if !bytes.Equal(guarded, make([]byte, len(guarded))) {
				t.Errorf("memory changed to %x", guarded)
			}
		})
	}
}

func TestTerminateFailsTheRequestThatItNames(t *testing.T) {
	for name, control := range map[string][]byte{"RFC": {0x01, 0x01, 0xE0, 0}, "siw": {0x10, 0x01, 0x07, 0}} {
		t.Run(name, func(t *testing.T) {
			p, e := scripted(t, iwarp.Provider{})
			sink := e.register(make([]byte, 8), verbs.LocalWrite)
			p.awaitRead(e, sink)
			p.awaitRead(e, sink)
			p.say(p.frame(rdmap.Header{Op: rdmap.OpTerminate, MSN: 1, Last: true}, append(control, p.read(2, 5, 0, 8)[:48]...)))
			err, ok := errors.AsType[*verbs.TerminateError](e.expect(verbs.EventDisconnected).Cause)
			if !ok || !err.FromPeer || [3]uint8{err.Layer, err.Type, err.Code} != [3]uint8{0, 1, 1} {
				t.Errorf("the cause is %v, want 0/1/1 from the peer", err)
			}
			e.completion(verbs.StatusFlushed)
			e.completion(verbs.StatusRemoteAccess)
			p.expectClose()
		})
	}
}

func TestCloseInsideAFrameIsAnErrorAfterTheWholeMessages(t *testing.T) {
	p, e := scripted(t, iwarp.Provider{})
	m := e.register(make([]byte, 8), verbs.LocalWrite)
	e.receiveInto(m.part(0, 4))
	e.receiveInto(m.part(4, 8))
	p.say(p.send(1, junk), p.send(2, junk)[:22])
	p.Close()
	cause := e.expect(verbs.EventDisconnected).Cause
	if !errors.Is(cause, io.ErrUnexpectedEOF) {
		t.Errorf("the cause is %v", cause)
	}
	e.completion(verbs.StatusOK)
	e.completion(verbs.StatusFlushed)
}
