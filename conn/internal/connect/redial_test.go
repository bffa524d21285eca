//go:build linux

package connect

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// redialClock is a simulator that has only a clock.
type redialClock struct{ now time.Time }

func (*redialClock) Attach(*loop.Loop) *rand.Rand                  { return rand.New(rand.NewPCG(1, 2)) }
func (c *redialClock) Now() time.Time                              { return c.now }
func (*redialClock) Go(func())                                     {}
func (*redialClock) AfterFunc(context.Context, func()) func() bool { return nil }
func (*redialClock) RunUntil(func() bool)                          {}

func newTestRedial(t *testing.T, custom func() backoff.BackOff) (Redial, *redialClock) {
	clock := &redialClock{time.Unix(1, 0)}
	l, err := loop.New(loop.Config{Simulator: clock})
	if err != nil {
		t.Fatal(err)
	}
	return NewRedial(l, custom, time.Minute), clock
}

func TestRedialGrowsWithJitterToItsCap(t *testing.T) {
	r, _ := newTestRedial(t, nil)
	seen := map[time.Duration]bool{}
	for i := range 50 {
		most := min(100*time.Millisecond<<min(i, 10), 5*time.Second)
		delay, err := r.Next()
		if err != nil || delay > most || delay < most/2 || seen[delay] {
			t.Fatalf("delay %d is %v, %v; want a new one up to %v", i, delay, err, most)
		}
		seen[delay] = true
	}
}

func TestRedialStartsAgainOnlyAfterALastingSuccess(t *testing.T) {
	r, clock := newTestRedial(t, func() backoff.BackOff { return backoff.WithMaxRetries(doubling(1, 100), 3) })
	expect := func(want time.Duration, wantErr error) {
		t.Helper()
		got, err := r.Next()
		if got != want || !errors.Is(err, wantErr) {
			t.Fatalf("got %v, %v; want %v, %v", got, err, want, wantErr)
		}
	}
	expect(1, nil)
	r.Connected()
	clock.now = clock.now.Add(time.Minute - 1)
	expect(2, nil)
	clock.now = clock.now.Add(time.Hour)
	expect(4, nil)
	expect(0, ErrNoMoreRetries)
	r.Connected()
	clock.now = clock.now.Add(time.Minute)
	expect(1, nil)
	r.Reset()
	expect(1, nil)
}

func TestRedialSurvivesABrokenSchedule(t *testing.T) {
	for _, fail := range []func(){runtime.Goexit, func() { panic("broken") }, func() {}} {
		r, _ := newTestRedial(t, func() backoff.BackOff {
			fail()
			return nil
		})
		_, err := r.Next()
		if !errors.Is(err, loop.ErrPanic) {
			t.Errorf("got %v, want ErrPanic", err)
		}
	}
}

func TestResolutionDoublesToItsCap(t *testing.T) {
	delays := ResolutionDelays()
	for _, want := range []time.Duration{250, 500, 1000, 2000, 3125, 3125} {
		got := delays.NextBackOff()
		if got != want*time.Millisecond {
			t.Fatalf("got %v, want %d ms", got, want)
		}
	}
}

func TestOnFailure(t *testing.T) {
	final := errors.New("final")
	for err, want := range map[error]Action{
		syscall.ECONNREFUSED:             Retry,
		&net.DNSError{IsTimeout: true}:   Retry,
		&net.DNSError{IsNotFound: true}:  RetryIfReconnecting,
		syscall.EADDRNOTAVAIL:            RetryIfReconnecting,
		SourceError{errors.New("no IP")}: RetryIfReconnecting,
		verbs.ErrPrivateDataSize:         GiveUp,
		final:                            GiveUp,
		&verbs.CMError{Event: verbs.EventConnectError, Status: -int(syscall.EADDRNOTAVAIL)}: Retry,
	} {
		got := OnFailure(fmt.Errorf("dial: %w", err), final)
		if got != want || got.Retries(false) != (want == Retry) || got.Retries(true) != (want != GiveUp) {
			t.Errorf("%v: got action %d, want %d", err, got, want)
		}
	}
}
