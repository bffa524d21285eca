//go:build linux

package iwarp_test

import (
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/rdmap"
)

type progress struct{ received, acknowledged uint64 }

// progressReaches waits for the counts, which no event announces.
func (e *end) progressReaches(want progress) (p progress) {
	e.t.Helper()
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		r := e.qp.(verbs.ProgressReporter)
		p = get(e.node, func() (progress, error) { return progress{r.BytesReceived(), r.BytesAcknowledged()}, nil })
		if p.received >= want.received && p.acknowledged >= want.acknowledged {
			return p
		}
	}
	e.t.Fatalf("progress is %+v, want %+v", p, want)
	return p
}

func TestProgressCountsPartsOfAMessage(t *testing.T) {
	_, e, _ := acceptRaw(newNode(t, iwarp.Provider{}))
	got := e.progressReaches(progress{acknowledged: 20})
	if got.received != 0 {
		t.Errorf("a silent server has sent %d bytes", got.received)
	}

	p, e := scripted(t, iwarp.Provider{})
	m := e.register(make([]byte, 16<<20), allRights)
	p.say(p.write(m.RemoteKey(), m.Addr(), noise(2000))[:1000])
	e.post(verbs.SendRequest{Op: verbs.OpWrite, Segments: m.all(), Key: 5})
	p.hear(nil, 1<<20)
	before := e.progressReaches(progress{1000, 1 << 20})
	if before.received >= 2000 || before.acknowledged >= 16<<20 {
		t.Errorf("%+v counts bytes that have not moved", before)
	}
	p.Close()
	e.expect(verbs.EventDisconnected)
	e.progressReaches(before)
}

func TestLittleWaitsUnsentInTheSocket(t *testing.T) {
	const size, count = 32 << 10, 200
	p, e := scripted(t, iwarp.Provider{})
	write := verbs.SendRequest{Op: verbs.OpWrite, Segments: e.register(noise(size), 0).all(), Key: 5}
	e.post(slices.Repeat([]verbs.SendRequest{write}, count)...)
	p.next()
	// A Write completes when the socket takes it. Each call is a turn of the loop.
	taken := 0
	for range 20 {
		taken += size * get(e.node, func() (int, error) { return e.cq.Poll(make([]verbs.Completion, count)) })
	}
	unsent := taken - int(e.progressReaches(progress{}).acknowledged)
	if unsent > 512<<10 {
		t.Errorf("the socket holds %d KiB", unsent>>10)
	}
}

func TestRequestsAndResponsesTakeTurns(t *testing.T) {
	const reads, sends = 4, 50
	for _, c := range []struct {
		name     string
		options  iwarp.Provider
		sendSize int
		// sendRun is how many Sends go between two responses.
		sendRun int
	}{
		{"Small", iwarp.Provider{}, 64, sends},
		{"Large", iwarp.Provider{}, 256 << 10, 1},
		{"LargeWithCRC", iwarp.Provider{CRC: true}, 256 << 10, 1},
	} {
		t.Run(c.name, func(t *testing.T) {
			p, e, _ := request(newNode(t, c.options), enhanced)
			m := e.register(make([]byte, 1<<20), allRights)
			// A responder holds these back until the Reads come.
			e.post(slices.Repeat([]verbs.SendRequest{{Segments: m.part(0, c.sendSize)}}, sends)...)
			var requests [][]byte
			for i := range uint32(reads) {
				requests = append(requests, p.read(i+1, m.RemoteKey(), m.Addr(), 1<<20))
			}
			p.say(requests...)
			var order []rdmap.Opcode
			for len(order) < reads+sends {
				h, _ := p.next()
				if h.Last {
					order = append(order, h.Op)
				}
			}
			if order[0] == rdmap.OpReadResponse {
				order = order[1:]
			}
			turn := append(slices.Repeat([]rdmap.Opcode{rdmap.OpSend}, c.sendRun), rdmap.OpReadResponse)
			want := slices.Repeat(turn, min(reads-1, sends/c.sendRun))
			if !slices.Equal(order[:len(want)], want) {
				t.Errorf("the order is %v, want it to begin %v", order, want)
			}
		})
	}
}

func TestListenerReportsASilentClient(t *testing.T) {
	n := newNode(t, iwarp.Provider{})
	p := dialRaw(t, n.listen(8))
	// The timeout passes while other tests run.
	t.Parallel()
	n.expectBadClient(p, syscall.ETIMEDOUT)
	_ = p.SetDeadline(time.Now().Add(patience))
	p.expectClose()
}
