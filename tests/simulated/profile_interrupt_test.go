package simulated

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// interruptAtEveryMoment ends a host's reactor or device at each of many moments within
// span, while work is under way. Nothing may be left, and no rule of the driver broken.
func interruptAtEveryMoment(t *testing.T, transport verbs.Transport, profile verbstest.Profile, span time.Duration, work func(*testing.T, *profiledHost) error) {
	const moments = 60
	for name, end := range map[string]func(*profiledHost){
		"reactor": func(h *profiledHost) { _ = h.Close() },
		"device":  func(h *profiledHost) { h.node.RemoveDevice(h.addr) },
	} {
		failures := 0
		for moment := range time.Duration(moments) {
			t.Run(name, func(t *testing.T) {
				h := newNetwork(t, transport).host(setup{profile: profile, unscripted: true})
				_, err := h.AfterFunc(span*moment/moments, func() { end(h) })
				bed.Must(t, err)
				if work(t, h) != nil {
					failures++
				}
				h.Advance(time.Second)
			})
		}
		if failures == 0 || failures == moments {
			t.Errorf("the end of the %s failed %d calls of %d, so it did not fall in between", name, failures, moments)
		}
	}
}

func TestPinSurvivesAnEndAtAnyMoment(t *testing.T) {
	interruptAtEveryMoment(t, verbs.RoCE, verbstest.MLX5, 15*time.Millisecond, func(t *testing.T, h *profiledHost) error {
		r := region(t, kib, 0)
		err := r.Pin(bed.Context(t), h.Reactor)
		h.Advance(time.Second)
		bed.Must(t, r.Close())
		bed.Receive(t, r.Done())
		return err
	})
}

// The end also falls inside the calls that start the listener and create the queues.
func TestListenAndDialSurviveAnEndAtAnyMoment(t *testing.T) {
	connect := func(_ *testing.T, h *profiledHost) error {
		ln, err := conn.Listen(h.Reactor, netip.AddrPortFrom(h.addr, 0).String(), conn.Config{})
		if err != nil {
			return err
		}
		_, err = h.tryDial(ln.Addr().String(), conn.Config{})
		return errors.Join(err, ln.Close())
	}
	interruptAtEveryMoment(t, verbs.RoCE, verbstest.MLX5, 60*time.Millisecond, connect)
	interruptAtEveryMoment(t, verbs.IWARP, verbstest.IRDMA, 60*time.Millisecond, connect)
}
