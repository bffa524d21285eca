//go:build linux

package datagram_test

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/rdmareactor/rdmareactor/conn/datagram"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

func briskly() backoff.BackOff { return backoff.NewConstantBackOff(5 * time.Millisecond) }
func twice() backoff.BackOff   { return backoff.WithMaxRetries(briskly(), 2) }

// failJoins turns the next n confirmations into errors.
func (s *spy) failJoins(n int) {
	s.alter = func(ev *verbs.Event) bool {
		if ev.Kind == verbs.EventMulticastJoin && n > 0 {
			n--
			ev.Kind, ev.Cause = verbs.EventMulticastError, errInjected
		}
		return true
	}
}

func TestGroupsReachTheirMembersAlone(t *testing.T) {
	withDatagrams(t, reactor.Config{Provider: newSpy(t)}, func(r *reactor.Reactor) {
		sender, both, one := open(t, r, datagram.Config{}), open(t, r, datagram.Config{}), open(t, r, datagram.Config{})
		red, blue := sender.group(0), sender.group(1)
		toRed, toBlue := sender.join(red), sender.join(blue)
		both.join(red)
		both.join(blue)
		one.join(blue)

		sender.say(toRed, "red")
		both.receives("red")
		sender.say(toBlue, "blue")
		both.receives("blue")
		one.say(one.receives("blue"), "reply")
		for string(testbed.Receive(t, sender.arrivals).payload) != "reply" {
			t.Log("the sender receives itself")
		}

		// In one turn, the send can overtake a worker that detaches the queue pair.
		var err error
		onLoop(t, r, func() { err = errors.Join(both.Leave(red), sender.Send(toRed, []byte("red at once"))) })
		testbed.Must(t, errors.Join(err, both.passes(red, fsm.Closed).Err))
		sender.say(toRed, "red again")
		sender.say(toBlue, "blue again")
		both.receives("blue again")
		both.close()
		testbed.Must(t, both.passes(blue, fsm.Closed).Err)
		got := both.Stats().Received
		if got != 3 {
			t.Errorf("a member that left received %d datagrams, want 3", got)
		}
	})
}

func TestMisuseOfGroupsIsNamed(t *testing.T) {
	withDatagrams(t, reactor.Config{}, func(r *reactor.Reactor) {
		s := open(t, r, datagram.Config{})
		group := s.group(0)
		wantError(t, s.Leave(group), datagram.ErrNotJoined, group.String())
		to := s.join(group)
		for addr, kind := range map[netip.Addr]error{
			group: datagram.ErrJoined, netip.AddrFrom16(group.As16()): datagram.ErrJoined,
			{}: datagram.ErrAddress, s.Addr().Addr(): datagram.ErrAddress, netip.MustParseAddr("ff12::1"): datagram.ErrAddress,
		} {
			_, err := s.Join(testbed.Context(t), addr)
			wantError(t, err, kind, addr.Unmap().String())
		}
		testbed.Must(t, s.Leave(group))
		wantError(t, s.Leave(group), datagram.ErrNotJoined)
		wantError(t, s.Send(to, nil), datagram.ErrNotJoined, group.String())

		// Leave has not finished yet, and the old Peer serves the new membership.
		testbed.Must(t, s.JoinFunc(group, nil))
		s.passes(group, fsm.Closed, fsm.Joining, fsm.Joined)
		s.say(to, "back")
		s.receives("back")

		var refusal error
		taken := 1
		onLoop(t, r, func() {
			for ; taken < 1000; taken++ {
				refusal = s.JoinFunc(netip.AddrFrom4([4]byte{239, 200, byte(taken >> 8), byte(taken)}), nil)
				if refusal != nil {
					break
				}
			}
			_ = s.Close()
		})
		if taken != 256 || !errors.Is(refusal, datagram.ErrTooMany) {
			t.Errorf("took %d groups, and then: %v", taken, refusal)
		}
	})
}

func TestFailedFirstJoinLeavesNothingBehind(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	spy := newSpy(t)
	withDatagrams(t, reactor.Config{Provider: spy}, func(r *reactor.Reactor) {
		s := open(t, r, datagram.Config{Timeout: time.Duration(testbed.Scale(1, 4)) * time.Second})
		group := s.group(0)
		failsWith := func(ctx context.Context, kind error) {
			t.Helper()
			_, err := s.Join(ctx, group)
			wantError(t, err, kind, group.String())
			wantError(t, s.passes(group, fsm.Joining, fsm.Closed).Err, kind)
		}
		onLoop(t, r, func() { spy.failJoins(1) })
		failsWith(testbed.Context(t), errInjected)

		ctx, cancel := context.WithCancel(t.Context())
		onLoop(t, r, func() {
			spy.alter = func(*verbs.Event) bool {
				cancel()
				return false
			}
		})
		failsWith(ctx, context.Canceled)
		failsWith(testbed.Context(t), os.ErrDeadlineExceeded)

		onLoop(t, r, func() { spy.alter = nil })
		s.join(group)
	})
}

func TestRejoinsAfterAnErrorWithASpanForEachStep(t *testing.T) {
	spy, spans := newSpy(t), tracetest.NewSpanRecorder()
	tracers := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
	withDatagrams(t, reactor.Config{Provider: spy, TracerProvider: tracers}, func(r *reactor.Reactor) {
		s := open(t, r, datagram.Config{Backoff: briskly})
		ctx, parent := tracers.Tracer("test").Start(testbed.Context(t), "parent")
		parent.End()
		group := s.group(0)
		to, err := s.Join(ctx, group)
		testbed.Must(t, err)
		s.passes(group, fsm.Joining, fsm.Joined)
		open := len(spans.Started()) - len(spans.Ended())
		if open != 0 {
			t.Errorf("%d spans stay open while joined", open)
		}
		onLoop(t, r, func() {
			spy.failJoins(1)
			spy.breakGroup(group)
			err = s.Send(to, nil)
		})
		wantError(t, err, datagram.ErrUnavailable, group.String())
		testbed.Must(t, s.SendWait(testbed.Context(t), to, []byte("back")))
		wantError(t, s.passes(group, fsm.Backoff).Err, errInjected)
		s.passes(group, fsm.Joining, fsm.Backoff, fsm.Joining, fsm.Joined)
		s.receives("back")
		s.close()

		var names []string
		for _, span := range spans.Ended() {
			if span.SpanContext().TraceID() == parent.SpanContext().TraceID() {
				names = append(names, span.Name())
			}
		}
		want := []string{
			"parent", "Idle → Joining", "Joining → Joined", "rdma.join",
			"Joined → Backoff", "Backoff → Joining", "Joining → Backoff", "Backoff → Joining", "Joining → Joined", "rdma.join",
			"Joined → Closed", "rdma.leave",
		}
		if !slices.Equal(names, want) {
			t.Errorf("got spans %q, want %q", names, want)
		}
	})
}

func TestMembershipEndsAloneWhenItsBackoffStops(t *testing.T) {
	spy := newSpy(t)
	withDatagrams(t, reactor.Config{Provider: spy}, func(r *reactor.Reactor) {
		s := open(t, r, datagram.Config{Backoff: twice})
		broken, sound := s.join(s.group(0)), s.join(s.group(1))
		onLoop(t, r, func() {
			spy.failJoins(2)
			spy.breakGroup(broken.IP())
		})
		wantError(t, s.SendWait(testbed.Context(t), broken, nil), datagram.ErrNotJoined)
		wantError(t, s.passes(broken.IP(), fsm.Backoff, fsm.Joining, fsm.Backoff, fsm.Joining, fsm.Backoff, fsm.Closed).Err, errInjected)
		s.say(sound, "still here")
		s.receives("still here")
	})
}

func TestGroupsComeBackWithThePort(t *testing.T) {
	spy := newSpy(t)
	withDatagrams(t, reactor.Config{Provider: spy}, func(r *reactor.Reactor) {
		s := open(t, r, datagram.Config{Backoff: briskly})
		addr, kept, left := s.Addr(), s.join(s.group(0)), s.join(s.group(1))
		onLoop(t, r, func() {
			_ = s.Send(kept, []byte("lost"))
			spy.bindErr = errInjected
			spy.portDown()
		})
		_, ok := errors.AsType[*verbs.DeviceError](s.passes(kept.IP(), fsm.Suspended).Err)
		if !ok {
			t.Error("the membership does not say that its device failed")
		}
		s.passes(left.IP(), fsm.Suspended)
		testbed.Idle(t, r)
		wantError(t, s.Send(kept, nil), datagram.ErrUnavailable)
		wantError(t, s.JoinFunc(s.group(2), nil), datagram.ErrUnavailable)
		wantError(t, s.ResolveFunc(addr.String(), func(datagram.Peer, error) {}), datagram.ErrUnavailable)
		testbed.Must(t, s.Leave(left.IP()))
		s.passes(left.IP(), fsm.Closed)

		onLoop(t, r, func() { spy.bindErr = nil })
		testbed.Must(t, s.SendWait(testbed.Context(t), kept, []byte("back")))
		testbed.Receive(t, s.writable)
		s.passes(kept.IP(), fsm.Joining, fsm.Joined)
		from := s.receives("back")
		if s.Addr() != addr || s.find(s) != from || s.Stats().SendDrops != 1 {
			t.Errorf("%v came back as %v, with %+v", addr, s.Addr(), s.Stats())
		}
	})
}

func TestEndpointEndsWhenItsBackoffStops(t *testing.T) {
	spy := newSpy(t)
	withDatagrams(t, reactor.Config{Provider: spy}, func(r *reactor.Reactor) {
		s := open(t, r, datagram.Config{Backoff: twice})
		to := s.join(s.group(0))
		onLoop(t, r, func() {
			spy.bindErr = errInjected
			spy.portDown()
		})
		wantError(t, s.SendWait(testbed.Context(t), to, nil), datagram.ErrClosed, errInjected.Error())
		wantError(t, testbed.Receive(t, s.closed), errInjected)
		s.passes(to.IP(), fsm.Suspended, fsm.Closed)
		testbed.Idle(t, r)
	})
}
