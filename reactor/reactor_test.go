//go:build linux

package reactor_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func TestNoWakeUpIsLost(t *testing.T) {
	testenv.CheckLeaks(t)
	for _, spin := range []time.Duration{0, time.Microsecond} {
		r := bed.Reactor(t, reactor.Config{Spin: spin})
		var posters sync.WaitGroup
		for range 3 {
			posters.Go(func() {
				ran := make(chan struct{}, 1)
				for range bed.Scale(2000, 100) {
					bed.Must(t, r.Post(func() { ran <- struct{}{} }))
					bed.Receive(t, ran)
				}
			})
		}
		posters.Wait()
	}
}

func TestTimersFireInOrderDespiteAnEndlessTask(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{})
	var again func()
	again = func() { _ = r.Post(again) }
	fired := make(chan int, 4)
	bed.Must(t, r.Post(func() {
		again()
		for _, n := range []int{1, 2, 3} {
			stop, _ := r.AfterFunc(time.Duration(n)*time.Millisecond, func() { fired <- n })
			if n == 2 {
				stop()
			}
		}
	}))
	first, second := bed.Receive(t, fired), bed.Receive(t, fired)
	if first != 1 || second != 3 {
		t.Errorf("timers %d and %d fired", first, second)
	}
}

// lines is a log that a test can wait on.
type lines chan string

func (l lines) Write(p []byte) (int, error) {
	l <- string(p)
	return len(p), nil
}

func TestStallsAndPanicsAreLoggedAndTheQueueIsBounded(t *testing.T) {
	logged := make(lines, 64)
	r := bed.Reactor(t, reactor.Config{Logger: slog.New(slog.NewTextHandler(logged, nil))})
	await := func(text string) {
		for line := ""; !strings.Contains(line, text); {
			line = bed.Receive(t, logged)
		}
	}
	release := make(chan struct{})
	bed.Must(t, r.Post(func() {
		<-release
		panic("oops")
	}))
	await("stalling the loop")
	var err error
	for i := 0; err == nil && i <= 1<<16; i++ {
		err = r.Post(func() {})
	}
	close(release)
	if !errors.Is(err, reactor.ErrBusy) {
		t.Errorf("got %v", err)
	}
	await("oops")
	devices, err := r.Devices(bed.Context(t))
	if err != nil || len(devices) == 0 {
		t.Errorf("afterwards: %v, %v", devices, err)
	}
}

func TestPinnedLoopRunsOnItsCPU(t *testing.T) {
	affinity := make(chan unix.CPUSet)
	bed.Must(t, bed.Reactor(t, reactor.Config{CPUs: []int{0}}).Post(func() {
		var set unix.CPUSet
		_ = unix.SchedGetaffinity(0, &set)
		affinity <- set
	}))
	set := bed.Receive(t, affinity)
	if set.Count() != 1 || !set.IsSet(0) {
		t.Errorf("the loop may run on %d CPUs", set.Count())
	}
	for _, cpu := range []int{-1, 1000, 1 << 20} {
		_, err := reactor.New(reactor.Config{CPUs: []int{cpu}})
		if err == nil || !strings.Contains(err.Error(), fmt.Sprint(cpu)) {
			t.Errorf("CPU %d: got %v", cpu, err)
		}
	}
}

func TestClosedReactorRefusesWork(t *testing.T) {
	testenv.CheckLeaks(t)
	r := bed.Reactor(t, reactor.Config{})
	bed.Must(t, r.Post(func() { _ = r.Close() }))
	bed.Receive(t, r.Done())
	_, devicesErr := r.Devices(context.Background())
	stop, timerErr := r.AfterFunc(0, func() {})
	stop()
	for _, err := range []error{r.Post(func() {}), devicesErr, timerErr} {
		if !errors.Is(err, net.ErrClosed) {
			t.Errorf("got %v", err)
		}
	}
}

func TestTheDefaultIsAnyAndLeavesSIWAlone(t *testing.T) {
	testenv.CheckLeaks(t)
	r, err := reactor.New(reactor.Config{})
	bed.Must(t, err)
	devices, err := r.Devices(bed.Context(t))
	bed.Must(t, err)
	usable := map[string]bool{}
	for _, d := range devices {
		usable[d.Name] = d.Unusable == ""
	}
	if r.Provider() != "any" || !usable["iwarp0"] || usable["siw0"] || testenv.InGuest() && !usable["rxe0"] {
		t.Errorf("the provider is %s, and these devices are usable: %v", r.Provider(), usable)
	}
	bed.Must(t, r.Shutdown(bed.Context(t)))
}

func TestProviderNames(t *testing.T) {
	for name, want := range map[string]verbs.Provider{" IWarp\n": iwarp.Provider{}, "IBV": ibv.Provider{}, "Auto": reactor.Any{}, "": reactor.Any{}} {
		got, err := reactor.ProviderNamed(name)
		if err != nil || got != want {
			t.Errorf("%q: got %v, %v", name, got, err)
		}
	}
	_, err := reactor.ProviderNamed("roce")
	if err == nil || !strings.Contains(err.Error(), "any, ibv or iwarp") {
		t.Errorf("got %v", err)
	}
}

func Example() {
	r, err := reactor.New(reactor.Config{Provider: iwarp.Provider{}})
	if err != nil {
		log.Panic(err)
	}
	_, _ = r.AfterFunc(time.Millisecond, func() {
		fmt.Println("on the loop of", r.Provider())
		_ = r.Close()
	})
	<-r.Done()
	// Output: on the loop of iwarp
}
