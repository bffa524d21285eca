//go:build linux

package reactor_test

import (
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"strings"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// slowLister is a provider whose list of devices comes from a worker.
type slowLister struct {
	iwarp.Provider
	verbs.Stack
	t       *testing.T
	list    func() []verbs.DeviceInfo
	host    verbs.Host
	listing bool
}

func (s *slowLister) Open(host verbs.Host, sink verbs.Sink) (_ verbs.Stack, err error) {
	s.host = host
	s.Stack, err = s.Provider.Open(host, sink)
	return s, err
}

func (s *slowLister) Devices(done func([]verbs.DeviceInfo, error)) {
	s.listing = true
	var devices []verbs.DeviceInfo
	s.host.Offload(verbs.LaneDial, func() { devices = s.list() }, func() {
		s.listing = false
		done(devices, nil)
	})
}

func (s *slowLister) Close(done func()) {
	if s.listing {
		s.t.Error("the provider is closed during a listing")
	}
	s.Stack.Close(done)
}

func TestSlowListingOfDevicesLeavesTheLoopFree(t *testing.T) {
	testenv.CheckLeaks(t)
	started, proceed := make(chan struct{}, 3), make(chan struct{}, 1)
	proceed <- struct{}{}
	r := bed.Reactor(t, reactor.Config{Provider: &slowLister{t: t, list: func() []verbs.DeviceInfo {
		started <- struct{}{}
		<-proceed
		return []verbs.DeviceInfo{{Name: "bad", Unusable: "RoCE is off"}, {Name: "good"}}
	}}})
	bed.Receive(t, started)
	listed := make(chan error, 1)
	go func() {
		devices, err := r.Devices(bed.Context(t))
		if err == nil && len(devices) != 2 {
			err = fmt.Errorf("got %+v", devices)
		}
		listed <- err
	}()
	bed.Receive(t, started)
	bed.Must(t, r.Close())
	bed.Usage(t, r)
	close(proceed)
	bed.Must(t, bed.Receive(t, listed))
}

func TestNewFailsIfEveryDeviceIsUnusable(t *testing.T) {
	testenv.CheckLeaks(t)
	_, err := reactor.New(reactor.Config{Provider: &slowLister{t: t, list: func() []verbs.DeviceInfo {
		return []verbs.DeviceInfo{{Name: "efa_0", Unusable: "it has no reliable QPs"}}
	}}})
	if err == nil || errors.Is(err, verbs.ErrNoDevice) || !strings.Contains(err.Error(), "efa_0 is unusable: it has no reliable QPs") {
		t.Errorf("got %v", err)
	}
}

func TestGoexitInTasksAndTimersIsLoggedAndHarmsNothing(t *testing.T) {
	testenv.CheckLeaks(t)
	logged := make(lines, 64)
	r := bed.Reactor(t, reactor.Config{Logger: slog.New(slog.NewTextHandler(logged, &slog.HandlerOptions{Level: slog.LevelError}))})
	bed.Must(t, r.Post(runtime.Goexit))
	_, err := r.AfterFunc(0, runtime.Goexit)
	bed.Must(t, err)
	for range 2 {
		line := bed.Receive(t, logged)
		if !strings.Contains(line, "a task called runtime.Goexit") {
			t.Errorf("logged %s", line)
		}
	}
	bed.Must(t, r.Drain(bed.Context(t)))
}
