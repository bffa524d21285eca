//go:build linux && rdmavm

package datagram_test

import (
	"bytes"
	"context"
	"errors"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn/datagram"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const udaddyPort = 7174

// stockPayload is what udaddy and mckey send, but for its contents.
var stockPayload = make([]byte, 100)

// stock runs one of rdma-core's programs, and yields its failure or nil.
func stock(t *testing.T, command string) <-chan error {
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	words := strings.Fields(command)
	result, ended := make(chan error, 1), make(chan struct{})
	go func() {
		defer close(ended)
		output, err := exec.CommandContext(ctx, words[0], words[1:]...).CombinedOutput()
		if err != nil {
			err = errors.Join(err, errors.New(command+": "+string(output)))
		}
		result <- err
	}()
	t.Cleanup(func() {
		cancel()
		<-ended
	})
	return result
}

func (s *station) hearsStock() datagram.Peer {
	s.t.Helper()
	got := testbed.Receive(s.t, s.arrivals)
	if len(got.payload) != len(stockPayload) || got.from.IP() != testenv.Addr() {
		s.t.Fatalf("got %d bytes from %v", len(got.payload), got.from)
	}
	return got.from
}

func TestStockUdaddyReachesUs(t *testing.T) {
	withDatagrams(t, reactor.Config{}, func(r *reactor.Reactor) {
		s := openAt(t, r, testenv.HostPort(udaddyPort), datagram.Config{})
		result := stock(t, "udaddy -C 10 -s "+testenv.Addr().String())
		for range 10 {
			testbed.Must(t, s.Send(s.hearsStock(), stockPayload))
		}
		testbed.Must(t, testbed.Receive(t, result))
	})
}

func TestWeReachStockUdaddy(t *testing.T) {
	withDatagrams(t, reactor.Config{}, func(r *reactor.Reactor) {
		s := open(t, r, datagram.Config{})
		result := stock(t, "udaddy -C 10 -b "+testenv.Addr().String())
		var peer datagram.Peer
		var err error
		testbed.Until(t, "udaddy listens", func() bool {
			peer, err = s.Resolve(testbed.Context(t), testenv.HostPort(udaddyPort))
			return !errors.Is(err, syscall.ECONNREFUSED)
		})
		testbed.Must(t, err)
		for range 10 {
			testbed.Must(t, s.Send(peer, stockPayload))
		}
		// udaddy waits for the completions of its replies, so all ten come.
		for range 10 {
			from := s.hearsStock()
			if from != peer {
				t.Fatalf("resolved %v, but the answer came from %v", peer, from)
			}
		}
		testbed.Must(t, testbed.Receive(t, result))
	})
}

func TestMulticastWithStockMckey(t *testing.T) {
	withDatagrams(t, reactor.Config{}, func(r *reactor.Reactor) {
		s := open(t, r, datagram.Config{})
		group := s.join(s.group(0))
		mckey := "mckey -m " + group.String() + " -b " + testenv.Addr().String()
		// mckey destroys its QP without waiting for its sends, so a few could all be lost.
		testbed.Must(t, testbed.Receive(t, stock(t, mckey+" -s -C 2000")))
		s.hearsStock()

		// Nothing shows when mckey has joined, so we send until it ends.
		result := stock(t, mckey+" -C 10")
		testbed.Until(t, "mckey has received", func() bool {
			testbed.Must(t, s.SendWait(testbed.Context(t), group, stockPayload))
			return len(result) > 0
		})
		testbed.Must(t, <-result)
	})
}

func TestRemovingTheDeviceLeaksNothingAndGroupsReturnWithIt(t *testing.T) {
	withDatagrams(t, reactor.Config{}, func(r *reactor.Reactor) {
		s := open(t, r, datagram.Config{})
		groups := []datagram.Peer{s.join(s.group(0)), s.join(s.group(1))}
		for _, group := range groups {
			s.say(group, "before")
			s.receives("before")
		}

		wait := testenv.RemoveDevice(t)
		for _, group := range groups {
			err := s.passes(group.IP(), fsm.Suspended).Err
			cause, ok := errors.AsType[*verbs.DeviceError](err)
			if !ok || cause.Device != testenv.Device() {
				t.Errorf("%v was lost to %v", group, err)
			}
		}
		// The kernel finishes only when nothing of ours is left on the device.
		wait()
		testbed.Idle(t, r)
		got := s.Stats().Handles
		if got != 0 {
			t.Errorf("%d handles outlive their device", got)
		}
		wantError(t, s.Send(groups[0], nil), datagram.ErrUnavailable)

		testenv.AddDevice(t)
		for _, group := range groups {
			testbed.Must(t, s.SendWait(testbed.Context(t), group, []byte("after")))
			s.receives("after")
		}
		other := open(t, r, datagram.Config{})
		other.say(other.find(s), "found again")
		s.receives("found again")

		s.close()
		other.close()
		for _, kind := range []string{"qp", "cm_id"} {
			testbed.Until(t, "the kernel has no "+kind+" of ours", func() bool {
				listed, err := exec.Command("rdma", "resource", "show", kind).Output()
				testbed.Must(t, err)
				return !bytes.Contains(listed, []byte(" pid "))
			})
		}
	})
}
