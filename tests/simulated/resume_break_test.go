//go:build linux

package simulated

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/debug"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

func TestSilentLinkIsReplacedWithinASecond(t *testing.T) {
	for _, transport := range []verbs.Transport{verbs.RoCE, verbs.IWARP} {
		for _, sender := range []string{"nobody", "dialler", "acceptor"} {
			t.Run(fmt.Sprint(transport, "/", sender), func(t *testing.T) {
				s := newSite(t, 1, transport, false)
				s.connect(conn.Config{Resume: outage}, conn.Config{Resume: outage})
				for turn := range 6 {
					s.Advance(time.Second + time.Duration(turn)*37*time.Millisecond)
					inUse := s.dialler.Info().Remote.Addr()
					s.server.rdma.Raise(inUse, verbs.PortDown)
					e := map[string]*end{"dialler": s.dialler, "acceptor": s.acceptor}[sender]
					if e != nil {
						bed.Must(t, e.send(200_000))
					}
					s.within(time.Second, "it resumes", func() bool { return len(s.dialler.breaks) > turn && len(s.acceptor.breaks) > turn })
					b := s.dialler.breaks[turn]
					if !errors.Is(b.Cause, conn.ErrPeerSilent) || b.Duration < 700*time.Millisecond || s.dialler.Info().Remote.Addr() == inUse {
						t.Fatalf("after %+v it is on %v", b, s.dialler.Info().Remote)
					}
					s.server.rdma.Raise(inUse, verbs.PortUp)
				}
				stats := s.dialler.Stats()
				if stats.Breaks != 6 || stats.TimeBroken < 4*time.Second {
					t.Errorf("the stats are %+v", stats)
				}
				s.finish()
			})
		}
	}
}

func TestOnlyTheOutageTimeAppliesDuringABreak(t *testing.T) {
	s := newSite(t, 1, verbs.RoCE, false)
	cfg := conn.Config{Resume: outage, NoRetry: true, StallTimeout: time.Second, CloseTimeout: 2 * time.Second, HeartbeatTimeout: time.Second, MaxBacklog: 100_000}
	s.connect(cfg, cfg)
	bed.Must(t, s.acceptor.send(90_000))
	for range 20 {
		s.Step()
	}
	s.cut()
	s.Advance(time.Second)
	for s.dialler.send(1000) == nil {
		continue
	}
	err := s.dialler.send(1)
	if !errors.Is(err, conn.ErrBacklogFull) || s.dialler.State() != fsm.Suspended {
		t.Fatalf("%v, and Send gives %v", s.dialler, err)
	}
	bed.Must(t, s.dialler.Close())
	s.Advance(outage - 5*time.Second)
	s.mend()
	s.within(2*time.Second, "it resumes", s.dialler.caughtUp)
	s.finish()
}

func TestOutageThatIsTooLong(t *testing.T) {
	s := connected(t)
	s.cut()
	s.Advance(outage)
	if s.dialler.closed+s.acceptor.closed > 0 {
		t.Fatalf("too early: %v; %v", s.dialler, s.acceptor)
	}
	s.dialler.wantEnd(2*time.Second, conn.ErrOutage)
	s.acceptor.wantEnd(time.Second, conn.ErrOutage)
}

func TestServerThatNoLongerHasTheConnection(t *testing.T) {
	for name, lose := range map[string]func(*site){
		"aborted": func(s *site) { s.acceptor.Abort() },
		"stopped": func(s *site) { _ = s.reactors[0].Close() },
		"restarted": func(s *site) {
			s.cut()
			_ = s.reactors[0].Close()
			s.Advance(5 * time.Second)
			_, err := conn.Listen(s.start(s.server), ":1", conn.Config{Resume: outage})
			bed.Must(s.t, err)
			s.mend()
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := connected(t)
			// Between two heartbeats, an end is free to say that it goes.
			s.Advance(time.Second + 30*time.Millisecond)
			lose(s)
			s.dialler.wantEnd(2500*time.Millisecond, conn.ErrForgotten)
			if errors.Is(s.dialler.err, conn.ErrOutage) {
				t.Error(s.dialler.err)
			}
		})
	}
}

func TestAConnectionCanResumeAsSoonAsItsDialHasOpened(t *testing.T) {
	for _, transport := range []verbs.Transport{verbs.RoCE, verbs.IWARP} {
		s := newSite(t, 1, transport, false)
		s.begin(conn.Config{Resume: outage}, conn.Config{Resume: outage})
		s.within(time.Second, "the dial opens", func() bool { return s.dialler.opened > 0 })
		s.Cut(s.client.rdma, s.server.rdma)
		bed.Must(t, s.dialler.send(10))
		s.Advance(outage / 2)
		s.Mend(s.client.rdma, s.server.rdma)
		s.within(outage/2, "the message arrives", s.dialler.caughtUp)
	}
}

func TestADialThatIsGivenUpLeavesNothingToWaitFor(t *testing.T) {
	for _, transport := range []verbs.Transport{verbs.RoCE, verbs.IWARP} {
		for steps, opened := 0, false; !opened; steps++ {
			s := newSite(t, 1, transport, false)
			s.begin(conn.Config{Resume: outage}, conn.Config{Resume: outage})
			for range steps {
				s.Step()
			}
			opened = s.dialler.opened > 0
			s.dialler.Abort()
			s.Advance(time.Second)
			if s.acceptor.opened != s.acceptor.closed {
				t.Fatalf("%v, given up after %d steps: %v", transport, steps, s.acceptor)
			}
		}
	}
}

func TestAbortEndsThePeerPromptly(t *testing.T) {
	s := connected(t)
	s.dialler.Abort()
	s.dialler.wantEnd(time.Second, conn.ErrAborted)
	s.acceptor.wantEnd(time.Second, conn.ErrPeerDisconnected)
}

func TestConnectionsOfAClosedListenerAreAsPatientAsOrdinaryOnes(t *testing.T) {
	for _, transport := range []verbs.Transport{verbs.RoCE, verbs.IWARP} {
		for _, frozen := range []string{"client", "server"} {
			// The dialler may or may not have heard of the close, and a new server may have the port.
			for _, notice := range []time.Duration{0, time.Second} {
				t.Run(fmt.Sprint(transport, "/", frozen, "/", notice), func(t *testing.T) {
					s := newSite(t, 1, transport, false)
					s.connect(conn.Config{Resume: outage}, conn.Config{Resume: outage})
					bed.Must(t, s.listener.Close())
					s.within(time.Second, "the port is free", func() bool { return isClosed(s.listener.Done()) })
					_, err := conn.Listen(s.start(s.server), ":1", conn.Config{Resume: outage})
					bed.Must(t, err)
					s.Advance(notice)
					bed.Must(t, errors.Join(s.dialler.send(100_000), s.acceptor.send(100_000)))
					paused := map[string]host{"client": s.client, "server": s.server}[frozen]
					paused.rdma.Freeze()
					s.Advance(10 * time.Second)
					paused.rdma.Thaw()
					s.finish()
				})
			}
		}
	}
}

func TestConnectionsOfAClosedListenerEndAsOrdinaryOnes(t *testing.T) {
	for _, closesFirst := range []bool{true, false} {
		s := newSite(t, 1, verbs.IWARP, false)
		s.connect(conn.Config{Resume: outage}, conn.Config{Resume: outage})
		if closesFirst {
			bed.Must(t, s.listener.Close())
			s.Advance(time.Second)
		}
		s.cut()
		s.Advance(time.Second)
		bed.Must(t, s.listener.Close())
		s.acceptor.wantEnd(15*time.Second, conn.ErrPeerSilent)
		if closesFirst {
			s.dialler.wantEnd(time.Second, conn.ErrPeerSilent)
		}
	}
	s := connected(t)
	bed.Must(t, s.listener.Close())
	s.Advance(time.Second)
	s.client.rdma.Raise(ip(3), verbs.QPFatal)
	s.dialler.wantEnd(time.Second, conn.ErrForgotten)
	s.acceptor.wantEnd(time.Second, conn.ErrPeerDisconnected)
}

func TestAnotherServerBehindTheNameIsPassedOver(t *testing.T) {
	s := newSite(t, 1, verbs.RoCE, false)
	s.begin(conn.Config{Resume: outage}, conn.Config{Resume: outage})
	s.dialler.Abort()
	_, err := conn.Listen(s.start(s.stranger()), ":1", conn.Config{Resume: outage})
	bed.Must(t, err)
	_, err = conn.Dial(bed.Context(t), s.reactors[1], "192.0.2.1:1,192.0.2.9:1", s.dialler.configure(conn.Config{Resume: outage}))
	bed.Must(t, err)
	s.Advance(time.Second)
	s.cut()
	s.Advance(10 * time.Second)
	s.mend()
	s.within(2*time.Second, "it resumes", func() bool { return len(s.dialler.breaks) == 1 })
	s.finish()
}

func TestSuspendedConnectionKeepsItsPlace(t *testing.T) {
	s, requests := newSite(t, 1, verbs.RoCE, false), 0
	s.connect(conn.Config{Resume: outage}, conn.Config{Resume: outage, MaxConns: 1, OnRequest: func(r *conn.Request) {
		requests++
		_ = r.Accept(nil)
	}})
	s.cut()
	s.Advance(2 * time.Second)
	other := s.start(s.stranger())
	_, err := conn.Dial(bed.Context(t), other, "192.0.2.1:1", conn.Config{NoRetry: true})
	if err == nil || !strings.Contains(err.Error(), "limit of connections") {
		t.Fatalf("a newcomer got %v", err)
	}
	s.listener.Pause()
	s.mend()
	s.within(2*time.Second, "it resumes", func() bool { return len(s.dialler.breaks) == 1 })
	if requests != 1 {
		t.Errorf("OnRequest ran %d times", requests)
	}
	s.finish()
}

func TestPausedProcessCostsOnlyALink(t *testing.T) {
	for _, client := range []bool{true, false} {
		s := connected(t)
		paused := map[bool]host{true: s.client, false: s.server}[client]
		for range 3 {
			bed.Must(t, errors.Join(s.dialler.send(100_000), s.acceptor.send(100_000)))
			paused.rdma.Freeze()
			s.Advance(10 * time.Second)
			paused.rdma.Thaw()
			s.within(3*time.Second, "the messages arrive", func() bool { return s.dialler.caughtUp() && s.acceptor.caughtUp() })
		}
		s.finish()
	}
}

// Each new link grants new credits, which must not add to what a paused reader holds.
func TestPausedReaderHoldsNoMoreAfterManyBreaks(t *testing.T) {
	s := connected(t)
	s.acceptor.Pause()
	var first uint64
	for turn := range 20 {
		for s.dialler.send(900) == nil {
			continue
		}
		s.Advance(time.Second)
		got := s.acceptor.Stats().MessagesReceived
		if turn == 0 {
			first = got
		} else if got != first || len(s.dialler.breaks) != turn {
			t.Fatalf("it holds %d messages after %d breaks, and held %d at first", got, len(s.dialler.breaks), first)
		}
		s.client.rdma.Raise(ip(3), verbs.QPFatal)
	}
	s.acceptor.Resume()
	s.finish()
}

func TestMovesBackToRDMAOnlyWhenThatIsHealthy(t *testing.T) {
	s := newSite(t, 1, verbs.RoCE, true)
	s.connect(conn.Config{Resume: outage}, conn.Config{Resume: outage})
	onRDMA := func() bool { return s.dialler.Info().Transport == verbs.RoCE }
	s.cut()
	s.within(2*time.Second, "it falls back", func() bool { return !onRDMA() })
	for range 20 {
		s.mend()
		s.Advance(4 * time.Second)
		s.cut()
		s.Advance(12 * time.Second)
		if len(s.dialler.breaks) != 1 {
			t.Fatalf("it flaps with the link: %v", s.dialler)
		}
	}
	s.mend()
	s.within(time.Minute, "it moves back", onRDMA)
	b := s.dialler.breaks[1]
	if b.Duration > 300*time.Millisecond || s.dialler.Info().Fallback != nil {
		t.Errorf("the move was %+v, and left %v", b, s.dialler.Info().Fallback)
	}
	// A link that fails again soon must prove itself for longer.
	s.cut()
	s.within(2*time.Second, "it falls back", func() bool { return !onRDMA() })
	s.mend()
	if s.RunUntil(19*time.Second, onRDMA) {
		t.Error("it moved back as soon as the first time")
	}
	s.within(10*time.Second, "it moves back", onRDMA)
	s.finish()
}

func TestOrdinaryConnectionUnlessBothEndsAsk(t *testing.T) {
	for _, times := range [][2]time.Duration{{outage, 0}, {0, outage}} {
		s := newSite(t, 1, verbs.RoCE, false)
		s.connect(conn.Config{Resume: times[0]}, conn.Config{Resume: times[1]})
		if s.dialler.Info().Resumable || s.acceptor.Info().Resumable {
			t.Error("Info says that it is resumable")
		}
		s.cut()
		s.dialler.wantEnd(time.Minute, net.ErrClosed)
		if len(s.dialler.breaks) > 0 || errors.Is(s.dialler.err, conn.ErrOutage) {
			t.Error(s.dialler)
		}
	}
}

func TestOneSidedOperationsAreRefused(t *testing.T) {
	s, ctx := connected(t), context.Background()
	memory := bed.Register(t, make([]byte, 8), conn.LocalWrite|conn.RemoteWrite).Slice(0, 8)
	_, lend := s.dialler.Lend(ctx, memory, conn.RemoteRead)
	_, describe := s.acceptor.Describe(ctx, memory)
	remote := conn.Descriptor{Length: 8}
	for _, err := range []error{lend, describe, s.dialler.Read(ctx, remote, 0, memory), s.dialler.Write(ctx, remote, 0, memory)} {
		if !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), "may resume on another device") {
			t.Errorf("got %v", err)
		}
	}
	s.dialler.sent = append(s.dialler.sent, make([]byte, 8))
	bed.Must(t, errors.Join(s.dialler.Post(conn.Op{Kind: conn.OpSend, Local: []conn.Slice{memory}}), s.dialler.Flush(ctx)))
	s.finish()
}

// The welcome's last 28 bytes are the ticket: an id of 8, the token, and an epoch of 4.
func TestWrongTokenDisturbsNothingAndTheRightOneIsNeverShown(t *testing.T) {
	s, spans := newSite(t, 1, verbs.RoCE, false), tracetest.NewSpanRecorder()
	s.tracers = trace.NewTracerProvider(trace.WithSpanProcessor(spans))
	var ticket []byte
	listening := faulttest.Wrap(s.client.rdma.Provider(), 1)
	listening.SetScript(faulttest.Script{Event: func(_ *faulttest.Stack, ev *verbs.Event) faulttest.Action {
		if ev.Kind == verbs.EventEstablished && ticket == nil {
			ticket = ev.PrivateData[16:44]
		}
		return faulttest.Pass
	}})
	s.client.faulty = verbstest.NewFaulty(listening, 1)
	s.connect(conn.Config{Resume: outage}, conn.Config{Resume: outage})
	for _, epoch := range []string{"\x00\x00\x00\x09", "\xff\xff\xff\xfe"} {
		hello := "Rx\x02\x04\x04\x00\x03\xff\x00\x10\x00\x00\x00\x08\x00\x00" + string(ticket[:23]) + string([]byte{ticket[23] ^ 1}) + epoch
		_, err := conn.Dial(bed.Context(t), s.reactors[1], "192.0.2.1:1", conn.Config{Raw: &conn.RawConfig{}, PrivateData: []byte(hello), NoRetry: true})
		if err == nil || !strings.Contains(err.Error(), "no such connection") {
			t.Fatalf("a wrong token got %v", err)
		}
	}
	s.Advance(time.Second)
	if len(s.acceptor.breaks) > 0 || s.acceptor.State() != fsm.Established {
		t.Fatal(s.acceptor)
	}
	s.client.rdma.Raise(ip(3), verbs.DeviceFatal)
	s.within(2*time.Second, "it resumes", func() bool { return len(s.acceptor.breaks) == 1 })
	shown := statusPage(s.reactors[0]) + statusPage(s.reactors[1])
	if !strings.Contains(shown, `"breaks":1`) || !strings.Contains(shown, `"resumable":true`) {
		t.Errorf("the page does not show the break: %s", shown)
	}
	s.finish()
	for _, span := range spans.Ended() {
		shown += fmt.Sprint(span.Name(), span.Attributes(), span.Events(), span.Status())
	}
	token := ticket[8:24]
	for _, form := range []string{string(token), hex.EncodeToString(token), strings.Trim(fmt.Sprintf("%q", token), `"`), strings.Trim(fmt.Sprintf("%d", token), "[]")} {
		if strings.Contains(shown+s.log.String(), form) {
			t.Errorf("the token is shown as %q", form)
		}
	}
	if !strings.Contains(shown, "rdma.resume") || !strings.Contains(shown, "Suspended → Established") {
		t.Error("the break has no spans")
	}
}

func statusPage(r *reactor.Reactor) string {
	w := httptest.NewRecorder()
	debug.Handler(r).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/?format=json", nil))
	return strings.Join(strings.Fields(w.Body.String()), "")
}
