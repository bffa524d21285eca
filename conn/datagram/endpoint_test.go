//go:build linux

package datagram_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/datagram"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

var errInjected = errors.New("injected")

func TestEverySizeUpToTheMTUIsAnswered(t *testing.T) {
	// These buffers cannot hold a full datagram together with its header.
	withDatagrams(t, reactor.Config{Pool: pool.Config{BufferSize: 1024, SlabSize: 64 << 10}}, func(r *reactor.Reactor) {
		client, server := open(t, r, datagram.Config{ReceiveDepth: 2}), open(t, r, datagram.Config{OnMessage: echo})
		to, mtu := client.find(server), client.MTU()
		sizes := []int{0, 1, 40, 128, 129, mtu - 40, mtu - 1, mtu}
		for _, size := range sizes {
			text := string(testbed.Payload(size, size))
			client.say(to, text)
			from := client.receives(text)
			if from != to || from.IP() != testenv.Addr() {
				t.Fatalf("sent to %v, and %v answered", to, from)
			}
		}
		wantError(t, client.Send(to, make([]byte, mtu+1)), datagram.ErrMessageSize, strconv.Itoa(mtu))
		wantError(t, client.Send(datagram.Peer{}, nil), datagram.ErrAddress)
		client.close()
		server.close()
		got, n := client.Stats(), uint64(len(sizes))
		if got != (datagram.Stats{Sent: n, Received: n}) {
			t.Errorf("got %+v after %d round trips", got, n)
		}
		wantError(t, client.Send(to, nil), net.ErrClosed)
		testbed.Idle(t, r)
	})
}

func TestCallbacksCanOpenResolveAndJoin(t *testing.T) {
	withDatagrams(t, reactor.Config{}, func(r *reactor.Reactor) {
		server := open(t, r, datagram.Config{})
		server.join(server.group(0))
		check := func(err error) bool {
			if err != nil {
				t.Error(err)
			}
			return err == nil
		}
		check(datagram.OpenFunc(r, testenv.HostPort(0), datagram.Config{}, func(e *datagram.Endpoint, err error) {
			_ = check(err) && check(e.ResolveFunc(server.Addr().String(), func(peer datagram.Peer, err error) {
				_ = check(err) && check(e.Send(peer, []byte("hello"))) && check(e.JoinFunc(server.group(0), func(group datagram.Peer, err error) {
					_ = check(err) && check(e.Send(group, []byte("hello")))
				}))
			}))
		}))
		direct, throughGroup := server.receives("hello"), server.receives("hello")
		if direct != throughGroup {
			t.Errorf("one sender is both %v and %v", direct, throughGroup)
		}
	})
}

func TestOpenNamesWhatIsWrong(t *testing.T) {
	withDatagrams(t, reactor.Config{Pool: pool.Config{MaxBytes: 1 << 20}}, func(r *reactor.Reactor) {
		taken, free := open(t, r, datagram.Config{}), testenv.HostPort(0)
		for _, c := range []struct {
			addr string
			cfg  datagram.Config
			kind error
			says string
		}{
			{"nonsense", datagram.Config{}, datagram.ErrAddress, "HOST:PORT"},
			{":0", datagram.Config{}, datagram.ErrAddress, "one device"},
			{"[::]:0", datagram.Config{}, datagram.ErrAddress, "one device"},
			{"239.192.0.1:0", datagram.Config{}, datagram.ErrAddress, "this machine's"},
			{taken.Addr().String(), datagram.Config{}, syscall.EADDRINUSE, "another port"},
			{free, datagram.Config{ReceiveDepth: 4097}, nil, "ReceiveDepth is 4097"},
			{free, datagram.Config{MaxBacklog: -1}, nil, "MaxBacklog"},
			{free, datagram.Config{MaxHandles: -1}, nil, "MaxHandles"},
			{free, datagram.Config{Timeout: -1}, nil, "Timeout"},
			{free, datagram.Config{ReceiveDepth: 4096}, pool.ErrExhausted, "ReceiveDepth"},
		} {
			c.cfg.OnClose = func(*datagram.Endpoint, error) { t.Errorf("%s never opened, and has closed", c.addr) }
			_, err := datagram.Open(testbed.Context(t), r, c.addr, c.cfg)
			wantError(t, err, c.kind, c.says)
		}
		taken.close()
		testbed.Idle(t, r)
	})
}

func TestOpenGivesUpWithItsContext(t *testing.T) {
	withDatagrams(t, reactor.Config{}, func(r *reactor.Reactor) {
		onLoop(t, r, func() {
			ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
			defer cancel()
			cfg := datagram.Config{OnClose: func(*datagram.Endpoint, error) { t.Error("an endpoint that nobody has was closed") }}
			_, err := datagram.Open(ctx, r, testenv.HostPort(0), cfg)
			if !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("waiting on the loop gave %v", err)
			}
		})
		testbed.Idle(t, r)
	})
}

func TestAddressesAsPeopleTypeThem(t *testing.T) {
	testenv.CheckLeaks(t)
	r := testbed.Reactor(t, reactor.Config{Provider: iwarp.Provider{}})
	four, six := openAt(t, r, " LocalHost:0", datagram.Config{}), openAt(t, r, "[::1]:0", datagram.Config{})
	for s, hosts := range map[*station][]string{four: {"LOCALHOST", "", "[::ffff:127.0.0.1]"}, six: {"[::1]", "[0:0::1]"}} {
		for _, host := range hosts {
			got, err := s.Resolve(testbed.Context(t), fmt.Sprintf("%s:%d ", host, s.Addr().Port()))
			want := s.find(s)
			if err != nil || got != want {
				t.Errorf("%q is %v (%v), want %v", host, got, err, want)
			}
		}
	}
	_, err := four.Resolve(testbed.Context(t), six.Addr().String())
	wantError(t, err, datagram.ErrAddress, "IP version")
	_, err = four.Resolve(testbed.Context(t), "239.192.0.1:1")
	wantError(t, err, datagram.ErrAddress, "Join")
}

func TestResolveOfAClosedEndpointIsRefused(t *testing.T) {
	withDatagrams(t, reactor.Config{}, func(r *reactor.Reactor) {
		client, gone := open(t, r, datagram.Config{}), open(t, r, datagram.Config{})
		gone.close()
		_, err := client.Resolve(testbed.Context(t), gone.Addr().String())
		wantError(t, err, syscall.ECONNREFUSED, gone.Addr().String())
	})
}

func TestUnansweredResolvesAreBounded(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	s := newSpy(t)
	s.alter = func(ev *verbs.Event) bool { return ev.Kind != verbs.EventAddrResolved }
	withDatagrams(t, reactor.Config{Provider: s}, func(r *reactor.Reactor) {
		hasty, patient := open(t, r, datagram.Config{Timeout: time.Duration(testbed.Scale(1, 4)) * time.Second}), open(t, r, datagram.Config{Timeout: time.Hour})
		addr := hasty.Addr().String()
		_, err := hasty.Resolve(testbed.Context(t), addr)
		wantError(t, err, os.ErrDeadlineExceeded)

		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		defer cancel()
		_, err = patient.Resolve(ctx, addr)
		wantError(t, err, context.DeadlineExceeded)
		onLoop(t, r, func() {})

		results := make(chan error, 256)
		for range cap(results) {
			testbed.Must(t, patient.ResolveFunc(addr, func(_ datagram.Peer, err error) { results <- err }))
		}
		wantError(t, patient.ResolveFunc(addr, func(datagram.Peer, error) {}), datagram.ErrTooMany, "256")
		patient.close()
		for range cap(results) {
			wantError(t, testbed.Receive(t, results), datagram.ErrClosed)
		}
	})
}

func TestPortCanBeOpenedAgainAtOnce(t *testing.T) {
	withDatagrams(t, reactor.Config{}, func(r *reactor.Reactor) {
		s := open(t, r, datagram.Config{})
		for range 5 {
			testbed.Must(t, s.Close())
			s = openAt(t, r, s.Addr().String(), datagram.Config{})
		}
		s.say(s.find(s), "again")
		s.receives("again")
	})
}

func TestPanicClosesOnlyItsEndpoint(t *testing.T) {
	withDatagrams(t, reactor.Config{Provider: newSpy(t)}, func(r *reactor.Reactor) {
		calls := 0
		bystander, faulty := open(t, r, datagram.Config{}), open(t, r, datagram.Config{OnMessage: func(*datagram.Endpoint, datagram.Message) {
			calls++
			panic("oops")
		}})
		faulty.join(faulty.group(0))
		to := bystander.find(faulty)
		bystander.say(to, "one")
		bystander.say(to, "two")
		wantError(t, testbed.Receive(t, faulty.closed), datagram.ErrPanic, "oops")
		wantError(t, faulty.Send(to, nil), datagram.ErrClosed, "oops")
		if calls != 1 {
			t.Errorf("OnMessage ran %d times", calls)
		}
		bystander.say(bystander.find(bystander), "alive")
		bystander.receives("alive")
	})
}

func TestClosingTheReactorClosesEndpoints(t *testing.T) {
	withDatagrams(t, reactor.Config{Provider: newSpy(t)}, func(r *reactor.Reactor) {
		s := open(t, r, datagram.Config{})
		s.say(s.join(s.group(0)), "last words")
		testbed.Must(t, r.Shutdown(testbed.Context(t)))
		wantError(t, testbed.Receive(t, s.closed), reactor.ErrClosed)
		wantError(t, s.passes(s.group(0), fsm.Closed).Err, reactor.ErrClosed)
		_, err := s.Join(testbed.Context(t), s.group(1))
		wantError(t, err, datagram.ErrClosed)
		_, err = datagram.Open(testbed.Context(t), r, testenv.HostPort(0), datagram.Config{})
		wantError(t, err, reactor.ErrClosed)
	})
}

func TestANilCallbackIsRefusedAndHarmsNothing(t *testing.T) {
	withDatagrams(t, reactor.Config{}, func(r *reactor.Reactor) {
		s := open(t, r, datagram.Config{})
		wantError(t, datagram.OpenFunc(r, testenv.HostPort(0), datagram.Config{}, nil), nil, "done is nil")
		wantError(t, s.ResolveFunc(s.Addr().String(), nil), nil, "done is nil")
		s.say(s.find(s), "still here")
		s.receives("still here")
	})
}

func TestGoexitInAnyCallbackClosesOnlyItsEndpoint(t *testing.T) {
	withDatagrams(t, reactor.Config{}, func(r *reactor.Reactor) {
		bystander := open(t, r, datagram.Config{})
		for _, where := range []string{"open", "resolve", "join", "OnMembership", "OnMessage", "OnWritable", "OnClose"} {
			exitIn := func(callback string) {
				if callback == where {
					runtime.Goexit()
				}
			}
			opened := make(chan *datagram.Endpoint, 1)
			testbed.Must(t, datagram.OpenFunc(r, testenv.HostPort(0), datagram.Config{
				MaxBacklog:   1,
				OnMembership: func(*datagram.Endpoint, datagram.Membership) { exitIn("OnMembership") },
				OnWritable:   func(*datagram.Endpoint) { exitIn("OnWritable") },
				OnClose:      func(*datagram.Endpoint, error) { exitIn("OnClose") },
				OnMessage:    func(*datagram.Endpoint, datagram.Message) { exitIn("OnMessage") },
			}, func(e *datagram.Endpoint, err error) {
				opened <- e
				if err != nil {
					t.Error(err)
					return
				}
				exitIn("open")
				_ = e.JoinFunc(bystander.group(0), func(datagram.Peer, error) { exitIn("join") })
				_ = e.ResolveFunc(e.Addr().String(), func(self datagram.Peer, _ error) {
					exitIn("resolve")
					_, _ = e.Send(self, nil), e.Send(self, nil)
					if where == "OnClose" {
						_ = e.Close()
					}
				})
			}))
			e := testbed.Receive(t, opened)
			testbed.Receive(t, e.Done())
			if where != "OnClose" {
				wantError(t, e.Err(), datagram.ErrPanic, "Goexit")
			}
			bystander.say(bystander.find(bystander), where)
			bystander.receives(where)
		}
		bystander.close()
		testbed.Idle(t, r)
	})
}

func TestDrainSendsTheBacklog(t *testing.T) {
	withDatagrams(t, reactor.Config{}, func(r *reactor.Reactor) {
		const count = 1000
		other := testbed.Reactor(t, reactor.Config{})
		sender := open(t, r, datagram.Config{})
		to := sender.find(open(t, other, datagram.Config{}))
		for range count {
			sender.say(to, "goodbye")
		}
		testbed.Must(t, r.Drain(testbed.Context(t)))
		testbed.Must(t, testbed.Receive(t, sender.closed))
		got := sender.Stats()
		if got.Sent != count {
			t.Errorf("got %+v", got)
		}
	})
}

func TestDrainReportsABacklogThatWasNotSent(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	s := newSpy(t)
	finish := make(chan func(error), 1)
	s.slow = func(_ verbs.Peer, done func(error)) bool {
		finish <- done
		return true
	}
	withDatagrams(t, reactor.Config{Provider: s}, func(r *reactor.Reactor) {
		sender := open(t, r, datagram.Config{Timeout: time.Duration(testbed.Scale(1, 4)) * time.Second})
		sender.say(sender.find(sender), "stuck")
		sender.join(sender.group(0))
		drained := make(chan error, 1)
		go func() { drained <- r.Drain(testbed.Context(t)) }()
		sender.passes(sender.group(0), fsm.Closed)
		done := testbed.Receive(t, finish)
		onLoop(t, r, func() { done(errInjected) })
		wantError(t, testbed.Receive(t, drained), os.ErrDeadlineExceeded, "backlog")
	})
}
