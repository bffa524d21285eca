//go:build linux

package datagram_test

import (
	"slices"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"
	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/rdmareactor/rdmareactor/conn/datagram"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

func notSoon() backoff.BackOff { return backoff.NewConstantBackOff(time.Hour) }

// onJoin swallows each confirmation of a join, and runs act on the loop instead.
func (s *spy) onJoin(act func()) {
	s.alter = func(ev *verbs.Event) bool {
		if ev.Kind == verbs.EventMulticastJoin {
			s.host.Post(act)
		}
		return ev.Kind != verbs.EventMulticastJoin
	}
}

func TestEveryTransitionOfAMembershipIsReached(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	spy, spans := newSpy(t), tracetest.NewSpanRecorder()
	tracers := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
	withDatagrams(t, reactor.Config{Provider: spy, TracerProvider: tracers}, func(r *reactor.Reactor) {
		// Each story starts in a group, and its first function runs on the loop.
		story := func(cfg datagram.Config, act func(*station), states ...fsm.State) {
			t.Helper()
			onLoop(t, r, func() { spy.alter = nil })
			s := open(t, r, cfg)
			s.join(s.group(0))
			onLoop(t, r, func() { act(s) })
			s.passes(s.group(0), states...)
			s.close()
		}
		leave := func(s *station) { _ = s.Leave(s.group(0)) }
		joinAgain := func(s *station) {
			leave(s)
			_ = s.JoinFunc(s.group(0), nil)
		}
		breakGroup := func(s *station) { spy.breakGroup(s.group(0)) }
		brisk, slow := datagram.Config{Backoff: briskly}, datagram.Config{Backoff: notSoon}
		hasty := datagram.Config{Backoff: briskly, Timeout: time.Duration(testbed.Scale(1, 4)) * time.Second}

		story(brisk, func(s *station) {
			joinAgain(s)
			_ = s.Close()
		}, fsm.Closed, fsm.Closed)
		story(brisk, func(s *station) {
			spy.failJoins(1)
			joinAgain(s)
		}, fsm.Closed, fsm.Joining, fsm.Closed)
		story(brisk, func(s *station) {
			joinAgain(s)
			leave(s)
		}, fsm.Closed, fsm.Joining, fsm.Closed)
		story(brisk, func(*station) { spy.portDown() }, fsm.Suspended, fsm.Joining, fsm.Joined)
		story(brisk, func(s *station) {
			spy.onJoin(spy.portDown)
			breakGroup(s)
		}, fsm.Backoff, fsm.Joining, fsm.Suspended)
		story(hasty, func(s *station) {
			spy.onJoin(func() {})
			breakGroup(s)
		}, fsm.Backoff, fsm.Joining, fsm.Backoff)
		story(slow, func(s *station) {
			breakGroup(s)
			leave(s)
		}, fsm.Backoff, fsm.Closed)
		story(slow, func(s *station) {
			breakGroup(s)
			spy.portDown()
			leave(s)
		}, fsm.Backoff, fsm.Suspended, fsm.Closed)
		story(datagram.Config{Backoff: twice}, func(s *station) {
			spy.failJoins(2)
			breakGroup(s)
		},
			fsm.Backoff, fsm.Joining, fsm.Backoff, fsm.Joining, fsm.Backoff, fsm.Closed)

		left := fsm.Membership().Transitions()
		for _, span := range spans.Ended() {
			attrs := attribute.NewSet(span.Attributes()...)
			from, _ := attrs.Value("rdma.state.from")
			event, _ := attrs.Value("rdma.event")
			left = slices.DeleteFunc(left, func(t fsm.Transition) bool {
				return string(t.From) == from.AsString() && string(t.Event) == event.AsString()
			})
		}
		if len(left) > 0 {
			t.Errorf("never reached, so test them or take them from the table: %v", left)
		}
	})
}
