//go:build linux && !race

package load

import (
	"context"
	"errors"
	"flag"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"
	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/fsm"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const many = 100_000

// threadTime is the CPU time of the calling thread, which a busy machine leaves alone.
func threadTime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &now)
	return time.Duration(now.Nano())
}

// givesWay fails if a neighbour's round trip waits for more than a quarter of the
// work, or for as much CPU time as the loop's watchdog calls a stall.
func givesWay(t *testing.T, r *reactor.Reactor, total int, finished func() int, trigger func()) {
	t.Helper()
	most, longest := worstRoundTrip(t, r, total, finished, trigger)
	if most > total/4 || longest > 250*time.Millisecond {
		t.Error("the work held the loop up")
	}
}

// worstRoundTrip runs trigger on r's loop, beside a connection that keeps an echo
// going there, until finished returns total. It returns the most work, and the most
// CPU time, that one round trip waited for.
func worstRoundTrip(t *testing.T, r *reactor.Reactor, total int, finished func() int, trigger func()) (int, time.Duration) {
	t.Helper()
	var (
		before, most  int
		last, longest time.Duration
	)
	done := make(chan struct{})
	p := bed.ConnectOn(t, r, r, conn.Config{OnMessage: func(c *conn.Conn, m conn.Message) {
		if last == 0 {
			runtime.LockOSThread()
			trigger()
			last = threadTime()
		}
		longest = max(longest, threadTime()-last)
		now := finished()
		most, before, last = max(most, now-before), now, threadTime()
		if now < total {
			bed.Echo(c, m)
			return
		}
		runtime.UnlockOSThread()
		close(done)
	}}, conn.Config{OnMessage: bed.Echo})
	bed.Must(t, p.Client.Send(nil))
	bed.Receive(t, done)
	t.Logf("a round trip waited for at most %d of them, and %v of CPU time", most, longest)
	if before != total {
		t.Errorf("%d finished, of %d", before, total)
	}
	return most, longest
}

var manyDials = flag.Int("dials", many/5, "how many dials end at once; each takes long to set up")

func TestManyDialsEndWithoutStallingTheLoop(t *testing.T) {
	for _, how := range []string{"cancel", "abort", "abort the newest first"} {
		t.Run(how, func(t *testing.T) {
			r, failed := newReactor(t), 0
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			addr, cfg := bed.VacantAddr(t, r), conn.Config{
				Backoff:     func() backoff.BackOff { return backoff.NewConstantBackOff(time.Hour) },
				OnDialError: func(*conn.Conn, *conn.DialError) { failed++ },
			}
			dials := make([]*conn.Conn, *manyDials)
			for i := range dials {
				var err error
				dials[i], err = conn.Start(ctx, r, addr, cfg)
				bed.Must(t, err)
				// After the first has failed, the others wait for its next attempt.
				if i == 0 || i == *manyDials-1 {
					bed.Until(t, "the dial waits", func() bool { return dials[i].State() == fsm.Backoff })
				}
			}
			givesWay(t, r, *manyDials, func() int { return failed }, func() {
				if how == "cancel" {
					cancel()
					return
				}
				if how != "abort" {
					slices.Reverse(dials)
				}
				for _, c := range dials {
					c.Abort()
				}
			})
		})
	}
}

// stuck returns a pair on which whatever the client posts has to wait, until the
// server resumes.
func stuck(t *testing.T, r *reactor.Reactor) (p *bed.Pair, write conn.Op) {
	p = bed.ConnectOn(t, r, r, conn.Config{MaxBacklog: 1 << 30}, conn.Config{OnMessage: ignore, MaxWindow: 1})
	write = conn.Op{Kind: conn.OpWrite, Local: []conn.Slice{bed.Register(t, []byte{1}, conn.LocalWrite).All()}, Remote: expose(t, p.Server.Conn, make([]byte, 1))}
	p.Server.Pause()
	for range 8 {
		bed.Must(t, p.Client.Send(make([]byte, 4000)))
	}
	return p, write
}

func TestManyQueuedOperationsFinishWithoutStallingTheLoop(t *testing.T) {
	for name, kind := range map[string]conn.OpKind{"write": conn.OpWrite, "read": conn.OpRead, "flush": conn.OpFlush} {
		for _, how := range []string{"resume", "abort"} {
			t.Run(name+"/"+how, func(t *testing.T) {
				r, finished := newReactor(t), 0
				p, op := stuck(t, r)
				op.Kind = kind
				if kind == conn.OpFlush {
					op = conn.Op{Kind: kind}
				}
				op.Done = func(err error) {
					finished++
					if (err == nil) != (how == "resume") && !t.Failed() {
						t.Errorf("operation %d: %v", finished, err)
					}
				}
				for range many {
					bed.Must(t, p.Client.Post(op))
				}
				givesWay(t, r, many, func() int { return finished }, map[string]func(){"resume": p.Server.Resume, "abort": p.Client.Abort}[how])
			})
		}
	}
}

func TestManyCancelledOperationsNeverStart(t *testing.T) {
	r := newReactor(t)
	p, write := stuck(t, r)
	target := make([]byte, 1)
	write.Remote = expose(t, p.Server.Conn, target)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var callers sync.WaitGroup
	var cancelled atomic.Int64
	for range many {
		callers.Go(func() {
			err := p.Client.Do(ctx, write)
			_, started := errors.AsType[*conn.InFlightError](err)
			if errors.Is(err, context.Canceled) && !started {
				cancelled.Add(1)
			}
		})
	}
	queued := -1
	bed.Until(t, "the backlog has stopped growing", func() bool {
		time.Sleep(50 * time.Millisecond)
		before := queued
		queued = p.Client.Stats().Backlog
		return queued == before
	})
	cancel()
	callers.Wait()
	p.Server.Resume()
	p.Finish(t)
	if cancelled.Load() != many || target[0] != 0 {
		t.Errorf("%d of %d operations were cancelled, and the target holds %d", cancelled.Load(), many, target[0])
	}
}

func TestManyWindowsEndWithoutStallingTheLoop(t *testing.T) {
	const each = 1000
	for _, how := range []string{"revoke", "close the region", "abort"} {
		t.Run(how, func(t *testing.T) {
			r, region := newReactor(t), bed.Register(t, make([]byte, 1), 0)
			ln, lent := bed.Listen(t, newReactor(t), conn.Config{}), make(chan *conn.Window, each)
			var conns []*conn.Conn
			var windows []*conn.Window
			for range many / each {
				c := bed.Dial(t, r, ln, conn.Config{})
				for range each {
					bed.Must(t, c.LendFunc(region.All(), conn.RemoteRead, func(w *conn.Window, err error) {
						lent <- w
						if err != nil {
							t.Error(err)
						}
					}))
				}
				for range each {
					windows = append(windows, bed.Receive(t, lent))
				}
				conns = append(conns, c)
				if t.Failed() {
					return
				}
			}
			ended := func() (n int) {
				for _, w := range windows {
					select {
					case <-w.Done():
						n++
					default:
					}
				}
				return n
			}
			// Each of the connections may take its turn before the neighbour, so only the
			// time is bounded. It is seconds if a window's cost grows with their number.
			_, longest := worstRoundTrip(t, r, many, ended, func() {
				switch how {
				case "revoke":
					for _, w := range windows {
						w.RevokeFunc(nil)
					}
				case "abort":
					for _, c := range conns {
						c.Abort()
					}
				default:
					_ = region.Close()
				}
			})
			if longest > time.Second {
				t.Error("the work held the loop up")
			}
		})
	}
}

func TestManyTimersAndTasksRunWithoutStallingTheLoop(t *testing.T) {
	// A reactor takes no more than 65,536.
	const count = 60_000
	for _, what := range []string{"timers", "tasks"} {
		t.Run(what, func(t *testing.T) {
			r, ran := newReactor(t), 0
			task := func() { ran++ }
			givesWay(t, r, count, func() int { return ran }, func() {
				var err error
				for i := 0; i < count && err == nil; i++ {
					if what == "tasks" {
						err = r.Post(task)
					} else {
						_, err = r.AfterFunc(time.Millisecond, task)
					}
				}
				if err != nil {
					t.Error(err)
				}
			})
		})
	}
}
