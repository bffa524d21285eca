//go:build linux

package iwarp_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/rdmap"
)

// mapFile maps noise(size), and then cuts the file to keep bytes.
func mapFile(t *testing.T, size, keep, protection int) []byte {
	f, err := os.Create(filepath.Join(t.TempDir(), "mapped"))
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	_, writeErr := f.Write(noise(size))
	b, err := unix.Mmap(int(f.Fd()), 0, size, protection, unix.MAP_SHARED)
	err = errors.Join(err, writeErr, f.Truncate(int64(keep)))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(b) })
	return b
}

func TestReadOnlyMappingIsReadThroughAWindow(t *testing.T) {
	const size = 1 << 20
	mapped := mapFile(t, size, size, unix.PROT_READ)
	client, server := pair(t, iwarp.Provider{})
	source, sink := server.register(mapped, verbs.BindWindows), client.register(make([]byte, size), verbs.LocalWrite)
	client.post(verbs.SendRequest{Op: verbs.OpRead, Segments: sink.all(), Key: server.lend(source, verbs.RemoteRead), RemoteAddr: source.Addr()})
	client.completion(verbs.StatusOK)
	if !bytes.Equal(sink.bytes, mapped) {
		t.Error("the file was corrupted")
	}
}

func TestTruncatedMappingFailsOnlyItsConnection(t *testing.T) {
	for _, size := range []int{100, 1 << 20} {
		for _, op := range []verbs.Opcode{verbs.OpWrite, verbs.OpRead} {
			for _, local := range []bool{true, false} {
				t.Run(fmt.Sprint(size, op, local), func(t *testing.T) {
					here, there := mapFile(t, size, size>>20<<19, unix.PROT_READ|unix.PROT_WRITE), make([]byte, size)
					if !local {
						here, there = there, here
					}
					client, server := pair(t, iwarp.Provider{})
					client.post(remote(op, client.register(here, allRights).all(), server.register(there, allRights)))
					if client.expect(verbs.EventDisconnected).Cause == nil || server.expect(verbs.EventDisconnected).Cause == nil {
						t.Error("the connection ended without a cause")
					}
					if local {
						client.completion(verbs.StatusLocalProtection)
					}
					connect(client.node, server.node)
				})
			}
		}
	}
}

func TestClosingARegionStopsAWriteInTheMiddleOfAFrame(t *testing.T) {
	for _, size := range []int{100, 60000} {
		p, e := scripted(t, iwarp.Provider{})
		m := e.register(make([]byte, size), allRights)
		e.receiveInto(nil)
		frame := p.write(m.RemoteKey(), m.Addr(), bytes.Repeat([]byte{1}, size))
		p.say(p.send(1, nil), frame[:rdmap.TaggedSize+10])
		e.completion(verbs.StatusOK)
		e.deregister(m)
		p.say(frame[rdmap.TaggedSize+10:])
		p.expectTerminate(e, verbs.EventDisconnected, rdmap.SinkSTag)
		n := bytes.Count(m.bytes, []byte{1})
		if n != 10 {
			t.Errorf("%d bytes were written, want the first 10", n)
		}
	}
}

func TestClosingARegionStopsAReadUnderWay(t *testing.T) {
	p, e := scripted(t, iwarp.Provider{})
	m := e.register(make([]byte, 32<<20), allRights)
	p.say(p.read(1, m.RemoteKey(), m.Addr(), uint32(len(m.bytes))))
	p.nextIs(rdmap.OpReadResponse)
	e.deregister(m)
	for i := 0; i < len(m.bytes); i += 512 {
		m.bytes[i] = 1
	}
	h, payload := p.next()
	for ; h.Op == rdmap.OpReadResponse; h, payload = p.next() {
		if h.Last || bytes.IndexByte(payload, 1) >= 0 {
			t.Fatal("the region was read after its Close")
		}
	}
	fault := rdmap.ParseTerminate(payload).Fault
	if fault != rdmap.SourceSTag {
		t.Errorf("terminated with %q", fault)
	}
}

func TestCompletedSendsSurviveACloseWithInputUnread(t *testing.T) {
	p, e := scripted(t, iwarp.Provider{})
	m := e.register(noise(4<<10), 0)
	// This fills the peer's window, so that the rest waits in our socket.
	const sent = 40
	for range sent {
		e.post(verbs.SendRequest{Segments: m.all()})
		e.completion(verbs.StatusOK)
	}
	e.closeID(e.id)
	p.say(p.frame(emptyWrite, nil))
	for range sent {
		p.nextIs(rdmap.OpSend)
	}
	p.expectClose()
}

func heap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestIdleConnectionHoldsUnder2KiB(t *testing.T) {
	const pairs = 200
	n := newNode(t, iwarp.Provider{})
	addr := n.listen(8)
	cq := getResult(n, func(result func(verbs.CQ, error)) { n.device.CreateCQ(verbs.CQConfig{Depth: 1 << 16}, result) })
	srq := getResult(n, func(result func(verbs.SRQ, error)) { n.pd.CreateSRQ(verbs.SRQConfig{Depth: 1 << 14}, result) })
	equip := func(id verbs.ID) verbs.QP {
		return getResult(n, func(result func(verbs.QP, error)) {
			id.CreateQP(n.pd, verbs.QPConfig{SendCQ: cq, ReceiveCQ: cq, SRQ: srq, Sizes: verbs.QPSizes{SendDepth: 128}}, result)
		})
	}
	burst := make([]verbs.SendRequest, 128)
	for i := range burst {
		burst[i].Op = verbs.OpWrite
	}
	before := heap()
	for range pairs {
		client := n.resolved(verbs.Reliable, addr)
		qp := equip(client)
		n.do(func() error { return client.Connect(someReads) })
		server := n.expect(verbs.EventConnectRequest).ID
		equip(server)
		n.do(func() error { return server.Accept(someReads) })
		n.expect(verbs.EventEstablished)
		n.expect(verbs.EventEstablished)
		get(n, func() (int, error) { return qp.PostSend(burst) })
	}
	each := (heap() - before) / (2 * pairs)
	t.Logf("%d bytes each", each)
	if each >= 2048 {
		t.Fail()
	}
}

func TestPeerThatNeverReadsHoldsOneFrame(t *testing.T) {
	p, e := scripted(t, iwarp.Provider{})
	m := e.register(make([]byte, 32<<20), allRights)
	e.receiveInto(nil)
	before := heap()
	for msn := range uint32(4) {
		p.say(p.read(msn+1, m.RemoteKey(), m.Addr(), uint32(len(m.bytes))))
	}
	p.say(p.send(1, nil))
	e.completion(verbs.StatusOK)
	for range 8 {
		e.path(e.id)
	}
	grown := heap() - before
	if grown > 256<<10 {
		t.Errorf("the heap grew by %d bytes", grown)
	}
}
