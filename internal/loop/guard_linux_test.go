package loop

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func startLoop(t testing.TB, cfg Config) *Loop {
	l, err := New(cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		l.Post(l.Stop)
		await(t, l, l.Done())
	})
	return l
}

func await(t testing.TB, l *Loop, signal <-chan struct{}) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	err := l.Await(ctx, signal)
	if err != nil {
		t.Fatal(err)
	}
}

func affinity() (set unix.CPUSet) {
	_ = unix.SchedGetaffinity(0, &set)
	return set
}

func TestTheLoopSurvivesGoexitInEveryKindOfWork(t *testing.T) {
	allowed, cpu := affinity(), 0
	for !allowed.IsSet(cpu) {
		cpu++
	}
	for name, cfg := range map[string]Config{"sleeping": {}, "spinning": {Spin: time.Millisecond}, "pinned": {CPUs: []int{cpu}}} {
		t.Run(name, func(t *testing.T) {
			l, done := startLoop(t, cfg), make(chan struct{})
			var failed []string
			exit := func(kind string) func() {
				return func() {
					l.Guard("outer", func() {
						l.Guard(kind, runtime.Goexit, func(err error) {
							if errors.Is(err, ErrPanic) {
								failed = append(failed, kind)
							}
						})
					}, func(error) { t.Error("an outer Guard reported the failure again") })
				}
			}
			var job Job
			runs := 0
			job.Init(l, Poll, func() {
				runs++
				if runs == 1 {
					exit("job")()
				}
				l.NewTimer(exit("timer")).Reset(0)
				l.NewTimer(exit("timer")).Reset(0)
				l.NewTimer(func() {
					set := affinity()
					if len(cfg.CPUs) > 0 && set.Count() != 1 {
						t.Error("the new goroutine is not pinned")
					}
					if !l.OnLoop() {
						t.Error("the new goroutine does not count as the loop")
					}
					close(done)
				}).Reset(10 * time.Millisecond)
			})
			l.Post(exit("task"))
			l.Post(func() {
				l.Offload(0, func() {}, func() {
					job.Schedule()
					exit("worker")()
				})
			})
			await(t, l, done)
			if l.OnLoop() {
				t.Error("the test's goroutine counts as the loop")
			}
			want := []string{"task", "worker", "job", "timer", "timer"}
			if !slices.Equal(failed, want) {
				t.Errorf("failures: got %v, want %v", failed, want)
			}
		})
	}
}

func TestGuardReturnsAfterAPanicAndAllocatesNothingWithout(t *testing.T) {
	l := startLoop(t, Config{})
	var failure error
	l.Guard("a test", func() { panic("boom") }, func(err error) { failure = err })
	if !errors.Is(failure, ErrPanic) || failure.Error() != "a callback panicked: boom" {
		t.Errorf("got %v", failure)
	}
	n := testing.AllocsPerRun(100, func() {
		calls := 0
		l.Guard("a test", func() { calls++ }, func(error) { calls-- })
	})
	if n != 0 {
		t.Errorf("Guard allocates %v times", n)
	}
}
