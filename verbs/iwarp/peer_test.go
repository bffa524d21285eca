//go:build linux

package iwarp_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/mpa"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/rdmap"
)

// peer is a plain TCP socket that says whatever a test has it say.
type peer struct {
	t testing.TB
	*net.TCPConn
	crc bool
}

var (
	enhanced   = mpa.Handshake{Revision: 2, Enhanced: true, IRD: 4, ORD: 4}
	emptyWrite = rdmap.Header{Op: rdmap.OpWrite, STag: 1, Last: true}
)

func newPeer(t testing.TB, c net.Conn, err error) *peer {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close() })
	_ = c.SetDeadline(time.Now().Add(patience))
	return &peer{t: t, TCPConn: c.(*net.TCPConn)}
}

func dialRaw(t testing.TB, to netip.AddrPort) *peer {
	c, err := net.Dial("tcp", to.String())
	return newPeer(t, c, err)
}

// acceptRaw has the provider dial a peer, and returns the request it sent.
func acceptRaw(n *node) (*peer, *end, mpa.Handshake) {
	l, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(localhost))
	if err != nil {
		n.t.Fatal(err)
	}
	defer l.Close()
	e := n.dial(l.Addr().(*net.TCPAddr).AddrPort(), someReads)
	c, err := l.Accept()
	p := newPeer(n.t, c, err)
	return p, e, p.handshake(mpa.Request)
}

// request has a peer dial the provider, which accepts.
func request(n *node, h mpa.Handshake) (*peer, *end, mpa.Handshake) {
	p := dialRaw(n.t, n.listen(8))
	p.say(h.Append(nil, mpa.Request))
	e := n.accept()
	reply := p.handshake(mpa.Reply)
	p.crc = reply.CRC
	return p, e, reply
}

// scripted returns an established connection on which both ends may send.
func scripted(t testing.TB, options iwarp.Provider) (*peer, *end) {
	p, e, _ := request(newNode(t, options), enhanced)
	e.expect(verbs.EventEstablished)
	p.say(p.frame(emptyWrite, nil))
	return p, e
}

func (p *peer) say(parts ...[]byte) {
	p.t.Helper()
	_, err := p.Write(bytes.Join(parts, nil))
	if err != nil {
		p.t.Fatal(err)
	}
}

func (p *peer) hear(b []byte, n int) []byte {
	p.t.Helper()
	more := make([]byte, n)
	_, err := io.ReadFull(p, more)
	if err != nil {
		p.t.Fatal(err)
	}
	return append(b, more...)
}

func (p *peer) handshake(kind mpa.Kind) mpa.Handshake {
	p.t.Helper()
	b := p.hear(nil, 20)
	h, _, err := mpa.Parse(p.hear(b, int(b[18])<<8|int(b[19])), kind)
	if err != nil {
		p.t.Fatal(err)
	}
	return h
}

func (p *peer) frame(h rdmap.Header, payload []byte) []byte {
	h.Payload = len(payload)
	return mpa.Finish(append(h.Append(nil), payload...), 0, p.crc)
}

func (p *peer) send(msn uint32, payload []byte) []byte {
	return p.frame(rdmap.Header{Op: rdmap.OpSend, MSN: msn, Last: true}, payload)
}

func (p *peer) write(key uint32, addr uint64, payload []byte) []byte {
	return p.frame(rdmap.Header{Op: rdmap.OpWrite, STag: key, Offset: addr, Last: true}, payload)
}

func (p *peer) read(msn, key uint32, addr uint64, size uint32) []byte {
	r := rdmap.ReadRequest{SinkSTag: 7, SinkOffset: 9, SourceSTag: key, SourceOffset: addr, Size: size}
	return p.frame(rdmap.Header{Op: rdmap.OpReadRequest, MSN: msn, Last: true}, r.Append(nil))
}

// next reads one FPDU.
func (p *peer) next() (h rdmap.Header, payload []byte) {
	p.t.Helper()
	b := p.hear(nil, mpa.LengthSize)
	b = p.hear(b, mpa.Size(b)-len(b))
	size := rdmap.HeaderSize(b)
	fault := h.Parse(b[:size])
	if fault != rdmap.None || p.crc && !mpa.Intact(b) {
		p.t.Fatalf("bad FPDU %x", b[:size])
	}
	return h, b[size:][:h.Payload]
}

func (p *peer) nextIs(op rdmap.Opcode) (rdmap.Header, []byte) {
	p.t.Helper()
	h, payload := p.next()
	if h.Op != op {
		p.t.Fatalf("got %+v, want opcode %d", h, op)
	}
	return h, payload
}

// awaitRead has the provider Read into sink, and returns a response's header.
func (p *peer) awaitRead(e *end, sink memory) rdmap.Header {
	e.post(verbs.SendRequest{Op: verbs.OpRead, Segments: sink.all(), Key: 5})
	_, payload := p.nextIs(rdmap.OpReadRequest)
	r := rdmap.ParseReadRequest(payload)
	return rdmap.Header{Op: rdmap.OpReadResponse, STag: r.SinkSTag, Offset: r.SinkOffset, Last: true}
}

func (p *peer) expectClose() {
	p.t.Helper()
	n, err := p.Read(make([]byte, 1))
	if !errors.Is(err, io.EOF) && !errors.Is(err, syscall.ECONNRESET) {
		p.t.Fatalf("read %d bytes and %v, want the end of the stream", n, err)
	}
}

// expectTerminate skips to a Terminate, which must be the stream's last FPDU
// and the cause of the provider's own event.
func (p *peer) expectTerminate(e *end, kind verbs.EventKind, want rdmap.Fault) {
	p.t.Helper()
	h, payload := p.next()
	for h.Op != rdmap.OpTerminate {
		h, payload = p.next()
	}
	got := rdmap.ParseTerminate(payload).Fault
	if got != want {
		p.t.Errorf("the peer was told %q (%x), want %q", got, payload[:2], want)
	}
	p.expectClose()
	cause := e.expect(kind).Cause
	err, ok := errors.AsType[*verbs.TerminateError](cause)
	if !ok || err.FromPeer || err.Control != [4]byte(payload) {
		p.t.Errorf("the cause is %v, want a Terminate sent for %q", cause, want)
	}
}
