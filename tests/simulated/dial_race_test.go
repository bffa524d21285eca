//go:build linux

package simulated

import (
	"encoding/hex"
	"errors"
	"math"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/fsm"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func TestABadAddressCostsOneDelayAtMost(t *testing.T) {
	const good, refusing, silent, unreachable, paused, full = 1, 2, 3, 4, 5, 6
	s := newDialSite(t)
	client := s.start(s.host(100).rdma())
	s.serve(s.start(s.host(good).rdma()), ":1", conn.Config{}, accept)
	s.host(refusing)
	s.serve(s.start(s.host(silent).rdma()), ":1", conn.Config{}, nil)
	s.serve(s.start(s.host(paused).rdma()), ":1", conn.Config{}, accept).Pause()
	s.serve(s.start(s.host(full).rdma()), ":1", conn.Config{MaxConns: 1}, accept)
	s.dial(client, at(full), conn.Config{}).wantOpen(t, "ibv", 0)
	for list, after := range map[string]time.Duration{
		at(good, silent):                      0,
		at(refusing, paused, full, good):      0,
		at(silent, good):                      attemptDelay,
		at(silent, silent, refusing, good):    attemptDelay,
		at(unreachable, silent, paused, good): 2 * attemptDelay,
	} {
		o := s.dial(client, list, conn.Config{NoRetry: true})
		o.wantOpen(t, "ibv", after)
		if o.Info().Remote.Addr() != ip(good) || o.Info().Fallback != nil {
			t.Errorf("%s: got %+v", list, o.Info())
		}
	}
}

func TestALostRaceNamesEveryAddressAndIsRetriedAsOne(t *testing.T) {
	s := newDialSite(t)
	client := s.start(s.host(100).rdma())
	s.host(1)
	s.serve(s.start(s.host(2).rdma()), ":1", conn.Config{}, nil)
	o := s.dial(client, at(1, 2), conn.Config{HandshakeTimeout: time.Second, Backoff: every(time.Millisecond, 2)})
	err, _ := errors.AsType[*conn.DialError](o.err)
	if err == nil || err.Attempts != 3 || err.State != fsm.Connecting || !errors.Is(err, syscall.ECONNREFUSED) {
		t.Fatalf("got %v", o.err)
	}
	text := o.err.Error()
	if !strings.Contains(text, at(1)+" by ibv: REJECTED") || !strings.Contains(text, at(2)+" by ibv: the handshake timed out") {
		t.Errorf("got %v", o.err)
	}
}

func TestAListenerCountsARaceOnce(t *testing.T) {
	s := newDialSite(t)
	h := s.host(1, 2, 3)
	r, spread := s.start(h.both()), []*reactor.Reactor{s.start(h.both()), s.start(h.both())}
	srv := s.serve(r, ":1", conn.Config{MaxConns: 1, MaxHandshakes: 1, Spread: spread}, nil)
	client := s.start(s.host(100).both())
	o := s.begin(client, at(1, 2, 3), conn.Config{})
	s.Advance(time.Second)
	srv.want(t, 1, 0)
	if bed.Usage(t, client).QPs != 6 {
		t.Fatalf("%d attempts are out, not 6", bed.Usage(t, client).QPs)
	}
	wantCounts(t, r, 1, 0, 0)

	srv.requests[0].SetValue("tenant")
	bed.Must(t, srv.requests[0].Accept([]byte("welcome")))
	s.await(o).wantOpen(t, "ibv", time.Second)
	s.Advance(time.Minute)
	srv.want(t, 1, 1)
	wantCounts(t, r, 1, 1, 0)
	c := srv.opened[0]
	if c.Value() != "tenant" || c.Info().Remote != o.Info().Local || c.Info().Provider != "ibv" || string(o.Info().PeerData) != "welcome" {
		t.Errorf("the server has %v and %+v, and the client %+v", c.Value(), c.Info(), o.Info())
	}
	qps := s.Live().QPs
	if qps != 2 {
		t.Errorf("%d queue pairs are left", qps)
	}
}

func TestTheAnswerServesARequestThatWasNotTheOneAsked(t *testing.T) {
	s := newDialSite(t)
	h, near := s.host(1), s.host(100)
	srv := s.serve(s.start(h.both()), ":1", conn.Config{}, func(r *conn.Request) {
		s.Cut(h.roce, near.roce)
		r.SetValue("tenant")
		accept(r)
	})
	s.dial(s.start(near.both()), at(1), conn.Config{}).wantOpen(t, "iwarp", 2*attemptDelay)
	s.Mend(h.roce, near.roce)
	s.Advance(time.Minute)
	srv.want(t, 1, 1)
	if srv.opened[0].Value() != "tenant" || srv.opened[0].Info().Provider != "iwarp" {
		t.Errorf("got %v and %+v", srv.opened[0].Value(), srv.opened[0].Info())
	}
}

func TestAListenerThatAnswersWithAnOlderVersionIsNamed(t *testing.T) {
	welcome, err := hex.DecodeString("527801020000ffff0000138800010000")
	bed.Must(t, err)
	s := newDialSite(t)
	s.serve(s.start(s.host(1, 2).embedded()), ":1", conn.Config{Raw: &conn.RawConfig{}, PrivateData: welcome}, func(r *conn.Request) {
		_ = r.Accept(welcome)
	})
	o := s.dial(s.start(s.host(100).embedded()), at(1, 2), conn.Config{})
	if !errors.Is(o.err, conn.ErrProtocol) || !strings.Contains(o.err.Error(), "version 2 of the protocol with version 1") {
		t.Errorf("got %v", o.err)
	}
}

func TestARejectionIsNeverBypassed(t *testing.T) {
	for name, reject := range map[string]func(*conn.Request, string) error{"final": (*conn.Request).Reject, "for now": (*conn.Request).RejectForNow} {
		wantRejected := func(t *testing.T, o *outcome) {
			t.Helper()
			err, _ := errors.AsType[*conn.RejectedError](o.err)
			if err == nil || err.Reason != "no" || err.Final != (name == "final") {
				t.Fatalf("got %v", o.err)
			}
		}
		t.Run(name+"/by another server", func(t *testing.T) {
			s := newDialSite(t)
			h := s.host(1)
			s.serve(s.start(h.rdma()), ":1", conn.Config{}, func(r *conn.Request) { _ = reject(r, "no") })
			beside, other := s.serve(s.start(h.embedded()), ":1", conn.Config{}, accept), s.serve(s.start(s.host(2).both()), ":1", conn.Config{}, accept)
			wantRejected(t, s.dial(s.start(s.host(100).both()), at(1, 2), conn.Config{Backoff: every(time.Second, 2)}))
			beside.want(t, 0, 0)
			other.want(t, 0, 0)
		})
		t.Run(name+"/when the refusal is lost", func(t *testing.T) {
			s := newDialSite(t)
			h, near := s.host(1), s.host(100)
			r := s.start(h.both())
			srv := s.serve(r, ":1", conn.Config{}, func(r *conn.Request) {
				s.Cut(h.roce, near.roce)
				_ = reject(r, "no")
			})
			wantRejected(t, s.dial(s.start(near.both()), at(1), conn.Config{NoRetry: true}))
			srv.want(t, 1, 0)
			wantCounts(t, r, 0, 0, 1)
		})
	}
}

func TestEachRoundIsANewQuestion(t *testing.T) {
	s := newDialSite(t)
	asked := 0
	srv := s.serve(s.start(s.host(1).both()), ":1", conn.Config{}, func(r *conn.Request) {
		asked++
		if asked == 1 {
			_ = r.RejectForNow("warming up")
		} else {
			accept(r)
		}
	})
	o := s.dial(s.start(s.host(100).both()), at(1), conn.Config{Backoff: every(time.Second, 1)})
	o.wantOpen(t, "ibv", time.Second)
	srv.want(t, 2, 1)
	bed.Must(t, o.Close())
	s.Advance(time.Second)
	if o.State() != fsm.Closed || o.LastDialError() != nil {
		t.Errorf("in %s, the last error of dialling is %v", o.State(), o.LastDialError())
	}
}

func TestARawDialHasOneRequestOut(t *testing.T) {
	s := newDialSite(t)
	raw := conn.Config{Raw: &conn.RawConfig{}, HandshakeTimeout: time.Hour}
	first, second := s.serve(s.start(s.host(1).rdma()), ":1", raw, nil), s.serve(s.start(s.host(2).rdma()), ":1", raw, accept)
	client := s.start(s.host(100).rdma())
	raw.HandshakeTimeout = time.Second
	o := s.begin(client, at(1, 2), raw)
	s.Advance(time.Second - slack)
	first.want(t, 1, 0)
	second.want(t, 0, 0)
	s.await(o).wantOpen(t, "ibv", time.Second)
	// Resolution is raced all the same.
	s.dial(client, at(9, 2), raw).wantOpen(t, "ibv", attemptDelay)
}

func TestEachDialKeepsItsOwnSchedule(t *testing.T) {
	s := newDialSite(t)
	h, client := s.host(1), s.start(s.host(100).rdma())
	patient := s.begin(client, at(1), conn.Config{Backoff: every(time.Minute, 1)})
	s.Advance(time.Second)
	hasty := s.dial(client, at(1), conn.Config{Backoff: every(50*time.Millisecond, 10)})
	err, _ := errors.AsType[*conn.DialError](hasty.err)
	if err == nil || err.Attempts != 11 || hasty.took < 500*time.Millisecond || hasty.took > 500*time.Millisecond+5*slack {
		t.Errorf("after %v the hasty dial gave %v", hasty.took, hasty.err)
	}
	s.Advance(10 * time.Second)
	if patient.ended {
		t.Fatalf("another dial used up the patient one's retries: %v", patient.err)
	}
	s.serve(s.start(h.rdma()), ":1", conn.Config{}, accept)
	s.dial(client, at(1), conn.Config{Backoff: every(time.Minute, 1)}).wantOpen(t, "ibv", 0)
	if !patient.ended || patient.err != nil {
		t.Errorf("the success did not wake the patient dial: %v", patient.err)
	}
}

func TestEachDialKeepsItsOwnHandshakeTimeout(t *testing.T) {
	s := newDialSite(t)
	r, client := s.start(s.host(1).rdma()), s.start(s.host(100).rdma())
	s.begin(client, at(1), conn.Config{HandshakeTimeout: time.Hour})
	s.Advance(time.Second)
	srv := s.serve(r, ":1", conn.Config{HandshakeTimeout: time.Hour}, nil)
	s.Advance(10 * time.Second)
	srv.want(t, 1, 0)
	o := s.dial(client, at(1), conn.Config{HandshakeTimeout: 50 * time.Millisecond, Backoff: every(0, 0)})
	if !errors.Is(o.err, conn.ErrHandshakeTimeout) || o.took > 50*time.Millisecond+slack {
		t.Errorf("after %v, got %v", o.took, o.err)
	}

	s.begin(client, at(1), conn.Config{HandshakeTimeout: 50 * time.Millisecond, Backoff: every(time.Minute, 1)})
	s.Advance(100 * time.Millisecond)
	o = s.begin(client, at(1), conn.Config{Backoff: every(0, 0)})
	s.Advance(time.Second)
	accept(srv.requests[len(srv.requests)-1])
	s.await(o).wantOpen(t, "ibv", time.Second)
}

func TestTheLargestDurationsMeanNoLimit(t *testing.T) {
	const most = time.Duration(math.MaxInt64)
	cfg := conn.Config{HandshakeTimeout: most, StallTimeout: most, CloseTimeout: most, HealthyAfter: most, Backoff: every(most, 1)}
	p := bed.Connect(t, cfg, cfg)
	bed.Must(t, p.Client.Send([]byte("hello")))
	p.Server.Expect(t, []byte("hello"))
	p.Finish(t)
}
