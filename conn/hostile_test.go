//go:build linux

package conn_test

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// rogue is a raw connection that has shaken hands as a managed one, and then
// sends whatever frames a test makes up.
type rogue struct {
	*conn.Conn
	*bed.Recorder
	spent uint32
}

const rogueCredits = 8

func newRogue(t testing.TB, victim *bed.Pair) *rogue { return newRogueWith(t, victim, wire.Terms{}) }

// newRogueWith asks for the features that hello has.
func newRogueWith(t testing.TB, victim *bed.Pair, hello wire.Terms) *rogue {
	hello.Version, hello.Reads, hello.FrameSize, hello.MaxMessage, hello.Credits = wire.Version, true, 4096, 1<<30, rogueCredits
	cfg := conn.Config{Raw: &conn.RawConfig{}, PrivateData: hello.Hello()}
	r := &rogue{Recorder: bed.Record(&cfg)}
	r.Conn = bed.Dial(t, victim.Client.Reactor(), victim.Listener, cfg)
	_, err := wire.ParseWelcome(r.Info().PeerData)
	bed.Must(t, err)
	return r
}

func frame(h wire.Header, body []byte) []byte {
	b := make([]byte, wire.HeaderSize)
	h.Put(b)
	return append(b, body...)
}

// send sends a frame whose header is honest.
func (r *rogue) send(kind wire.Kind, body []byte) {
	if kind.IsData() {
		r.spent++
	}
	_ = r.Send(frame(wire.Header{Kind: kind, Limit: rogueCredits, Spent: r.spent}, body))
}

func stillEchoes(t *testing.T, p *bed.Pair) {
	t.Helper()
	message := bed.Payload(1, 20_000)
	bed.Must(t, p.Client.Send(message))
	p.Client.Expect(t, message)
}

func bare(h wire.Header) func(*rogue) { return func(r *rogue) { _ = r.Send(frame(h, nil)) } }

var violations = map[string]func(*rogue){
	"short frame":                func(r *rogue) { _ = r.Send([]byte{1, 2, 3}) },
	"unknown kind":               bare(wire.Header{Kind: 99}),
	"spends what it lacks":       bare(wire.Header{Kind: wire.Packed, Limit: rogueCredits, Spent: 5000}),
	"spends nothing on data":     bare(wire.Header{Kind: wire.Packed, Limit: rogueCredits}),
	"takes its grant back":       bare(wire.Header{Kind: wire.Update, Limit: rogueCredits - 1}),
	"replies to nothing":         bare(wire.Header{Kind: wire.Reply, Limit: rogueCredits}),
	"acknowledges no close":      bare(wire.Header{Kind: wire.Update, Limit: rogueCredits, Flags: wire.FinAck}),
	"fetched what was not lent":  bare(wire.Header{Kind: wire.Update, Limit: rogueCredits, LendsDone: 1}),
	"record past its frame":      func(r *rogue) { r.send(wire.Packed, wire.AppendRecordLength(nil, 9)) },
	"message past the limit":     func(r *rogue) { r.send(wire.First, wire.AppendSize(nil, 1<<20+1)) },
	"fragment without a start":   func(r *rogue) { r.send(wire.More, []byte("x")) },
	"lends pieces that are none": func(r *rogue) { r.send(wire.Lend, wire.AppendLend(nil, nil, make([]wire.Piece, 2))) },
	"fragment past its message": func(r *rogue) {
		r.send(wire.First, wire.AppendSize(nil, 4))
		r.send(wire.More, []byte("12345"))
	},
	"message inside a message": func(r *rogue) {
		r.send(wire.First, wire.AppendSize(nil, 4))
		r.send(wire.Packed, nil)
	},
	"data after its close": func(r *rogue) {
		r.send(wire.Fin, nil)
		r.send(wire.Packed, nil)
	},
}

func expectViolationsToBeReported(t *testing.T, p *bed.Pair, before func()) {
	t.Helper()
	for name, misbehave := range violations {
		before()
		misbehave(newRogue(t, p))
		err := bed.Receive(t, p.Server.Closed)
		if !errors.Is(err, conn.ErrProtocol) {
			t.Errorf("%s: got %v", name, err)
		}
	}
	stillEchoes(t, p)
}

var strictServer = conn.Config{OnMessage: bed.Echo, MaxMessageSize: 1 << 20, OnPeerClose: func(*conn.Conn) {}}

func TestPeerThatBreaksTheProtocolIsDroppedAlone(t *testing.T) {
	testenv.CheckLeaks(t)
	p := bed.Connect(t, conn.Config{}, strictServer)
	expectViolationsToBeReported(t, p, func() {})
	p.Client.Abort()
	bed.Idle(t, p.Server.Reactor())
}

func TestPeerThatIgnoresCreditsIsDroppedAlone(t *testing.T) {
	// On a device's SRQ the offender can take others' receives before it is
	// dropped, which is what private queues are for.
	for _, private := range []bool{true, testenv.InGuest()} {
		p := bed.Connect(t, conn.Config{}, conn.Config{OnMessage: bed.Echo, PrivateQueue: private})
		r := newRogue(t, p)
		bed.Receive(t, p.Server.Opened).Pause()
		for range 300 {
			r.send(wire.Packed, wire.AppendRecord(nil, make([]byte, 1000)))
		}
		stillEchoes(t, p)
		err := bed.Receive(t, p.Server.Closed)
		if err == nil {
			t.Error("the offender ended cleanly")
		}
		stillEchoes(t, p)
		p.Finish(t)
	}
}

func TestUnfinishedMessageGivesUpItsMemoryAtTheDeadline(t *testing.T) {
	const size = 64 << 10
	server := bed.Reactor(t, reactor.Config{MaxReassembly: size})
	stall := time.Duration(bed.Scale(500, 3000)) * time.Millisecond
	p := bed.ConnectOn(t, bed.Reactor(t, reactor.Config{}), server, conn.Config{}, conn.Config{OnMessage: bed.Echo, StallTimeout: stall})
	newRogue(t, p).send(wire.First, wire.AppendSize(nil, size))
	err := bed.Receive(t, p.Server.Closed)
	if !errors.Is(err, conn.ErrStalled) {
		t.Errorf("got %v", err)
	}
	stillEchoes(t, p)
}

func TestLentMessageWithAFalseKeyEndsOnlyItsConnection(t *testing.T) {
	p := bed.Connect(t, conn.Config{}, conn.Config{OnMessage: bed.Echo})
	newRogue(t, p).send(wire.Lend, wire.AppendLend(nil, nil, []wire.Piece{{Addr: 4096, Key: 0x123400, Length: 50_000}}))
	err := bed.Receive(t, p.Server.Closed)
	if !errors.Is(err, verbs.ErrAccess) && !errors.Is(err, conn.ErrProtocol) {
		t.Errorf("got %v", err)
	}
	stillEchoes(t, p)
}

func TestSilentPeerIsDroppedAndASlowOneIsNot(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	timeout := time.Duration(bed.Scale(1500, 6000)) * time.Millisecond
	p := bed.Connect(t, conn.Config{HeartbeatTimeout: -1}, conn.Config{HeartbeatTimeout: timeout, MaxBacklog: 1 << 20})
	p.Client.Pause()
	for p.Server.Send(make([]byte, 4000)) == nil {
		continue
	}
	// The slow peer has been connected for longer than each silent one.
	for range 2 {
		newRogue(t, p)
		err := bed.Receive(t, p.Server.Closed)
		if !errors.Is(err, conn.ErrPeerSilent) {
			t.Fatalf("got %v", err)
		}
	}
	p.Client.Resume()
	p.Finish(t)
}

func TestBadFrameThatOvertakesTheHandshakeIsReported(t *testing.T) {
	faults := faulttest.Wrap(testenv.Provider(), 1)
	p := bed.ConnectOn(t, bed.Reactor(t, reactor.Config{}), bed.Reactor(t, reactor.Config{Provider: faults}), conn.Config{}, strictServer)
	expectViolationsToBeReported(t, p, func() {
		arrived := false
		faults.SetScript(faulttest.Script{
			Event: func(_ *faulttest.Stack, ev *verbs.Event) faulttest.Action {
				if ev.Kind == verbs.EventEstablished && !arrived {
					return faulttest.Hold
				}
				return faulttest.Pass
			},
			Polled: func(c verbs.Completion) {
				if c.Op == verbs.OpReceive && c.Status == verbs.StatusOK && !arrived {
					arrived = true
					faults.Post(func(s *faulttest.Stack) { s.ReleaseEvents() })
				}
			},
		})
	})
}

func TestListenerWaitsForADiallerThatMustSendFirst(t *testing.T) {
	p := bed.Connect(t, conn.Config{}, conn.Config{OnMessage: bed.Echo})
	r := newRogueWith(t, p, wire.Terms{Commits: true})
	stillEchoes(t, p)
	welcome, _ := wire.ParseWelcome(r.Info().PeerData)
	if !welcome.Racing || len(p.Server.Opened)+len(r.Messages) > 0 {
		t.Fatalf("the listener did not wait, and answered %+v", welcome)
	}
	r.send(wire.Update, nil)
	bed.Receive(t, p.Server.Opened)
}

func TestDiallerAsksToSendFirstOnlyOnKernelIWARP(t *testing.T) {
	r, hellos := bed.Reactor(t, reactor.Config{}), make(chan []byte, 1)
	ln := bed.Listen(t, r, conn.Config{Raw: &conn.RawConfig{}, OnRequest: func(request *conn.Request) {
		hellos <- slices.Clone(request.PrivateData())
		_ = request.Reject("seen")
	}})
	_, _ = conn.Dial(bed.Context(t), r, ln.Addr().String(), conn.Config{NoRetry: true})
	hello, err := wire.ParseHello(bed.Receive(t, hellos))
	if err != nil || hello.Commits != testenv.OnSIW() {
		t.Errorf("got %+v, %v", hello, err)
	}
}
