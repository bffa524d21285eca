//go:build linux

package failure

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/fsm"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// The fabric's clock makes the deadline exact, however busy the machine is.
func TestSilenceIsNoticedWithinTheDefaultDeadline(t *testing.T) {
	const deadline = 15 * time.Second
	for seed := range uint64(30) {
		f := verbstest.NewFabric(seed)
		transport := []verbs.Transport{verbs.RoCE, verbs.IWARP}[seed%2]
		near, far := f.AddNode(transport, netip.MustParseAddr("192.0.2.1")), f.AddNode(transport, netip.MustParseAddr("192.0.2.2"))
		client, server := bed.Reactor(t, reactor.Config{Provider: near.Provider()}), bed.Reactor(t, reactor.Config{Provider: far.Provider()})
		ln, err := conn.Listen(server, "192.0.2.2:0", conn.Config{})
		bed.Must(t, err)
		c := bed.Dial(t, client, ln, conn.Config{})
		f.Advance(2*deadline + time.Duration(seed)*170*time.Millisecond)
		if closed(c.Done()) {
			t.Fatalf("seed %d: an idle connection ended with %v", seed, c.Err())
		}

		far.Freeze()
		if !f.RunUntil(deadline, func() bool { return c.State() != fsm.Established }) {
			t.Errorf("seed %d: the connection outlived its frozen peer by %v", seed, deadline)
		}
		f.RunUntil(time.Second, func() bool { return closed(c.Done()) })
		if !errors.Is(c.Err(), conn.ErrPeerSilent) {
			t.Errorf("seed %d: got %v", seed, c.Err())
		}
		far.Thaw()
	}
}
