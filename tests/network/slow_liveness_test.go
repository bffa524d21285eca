//go:build linux && netns

package network

import (
	"errors"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/netns"
)

// timeout stands for HeartbeatTimeout and StallTimeout where a test shortens them.
const timeout = 2 * time.Second

// The transfers would take over half an hour. The test watches them for 36 s,
// which is longer than any default timeout.
func TestMinimumRateKeepsAConnectionAlive(t *testing.T) {
	t.Parallel()
	// This leaves 100 kbit/s after TCP's headers and acknowledgements.
	const rate = 112_000
	for _, tr := range transfers {
		onLink(t, tr.name, rate, func(t *testing.T) {
			p := bed.Connect(t, tr.config(0), tr.config(0))
			tr.start(t, p.Client, p.Server, make([]byte, 32<<20))
			carry(t, 36*rate/8, p)
		})
	}
}

func TestTransferOutlastsTheTimeouts(t *testing.T) {
	t.Parallel()
	const rate, size = 3 * megabit, 2 << 20
	for _, tr := range transfers {
		onLink(t, tr.name, rate, func(t *testing.T) {
			p := bed.Connect(t, tr.config(timeout), tr.config(timeout))
			complete(t, p, tr.start(t, p.Server, p.Client, bed.Payload(1, size)))
			p.Finish(t)
		})
	}
}

func TestTransfersBothWaysOutlastTheTimeouts(t *testing.T) {
	t.Parallel()
	const rate, size = 20 * megabit, 8 << 20
	for _, tr := range []transfer{write, read, split, lent} {
		onLink(t, tr.name, rate, func(t *testing.T) {
			p := bed.Connect(t, tr.config(2*timeout), tr.config(2*timeout))
			complete(t, p, tr.start(t, p.Client, p.Server, bed.Payload(1, size)), tr.start(t, p.Server, p.Client, bed.Payload(2, size)))
			p.Finish(t)
		})
	}
}

func TestGracefulCloseWaitsForASlowTransfer(t *testing.T) {
	t.Parallel()
	for _, tr := range []transfer{write, read, split, lent} {
		onLink(t, tr.name, 3*megabit, func(t *testing.T) {
			p := bed.Connect(t, tr.config(timeout), tr.config(timeout))
			tr.start(t, p.Client, p.Server, bed.Payload(1, 2<<20))
			p.Finish(t)
			bed.Receive(t, p.Server.Messages)
		})
	}
}

// Each connection has 400 kbit/s, if TCP shares the link fairly.
func TestHundredsOfTransfersShareALink(t *testing.T) {
	t.Parallel()
	const conns, rate, size = 200, 80 * megabit, 768 << 10
	onLink(t, "mixed", rate, func(t *testing.T) {
		client, server := bed.Reactor(t, reactor.Config{}), bed.Reactor(t, reactor.Config{})
		kinds := []transfer{write, read, split, lent}
		pairs, waits := make([]*bed.Pair, conns), make([]func() error, conns)
		for i := range pairs {
			cfg := kinds[i%len(kinds)].config(5 * timeout)
			pairs[i] = bed.ConnectOn(t, client, server, cfg, cfg)
		}
		for i, p := range pairs {
			waits[i] = kinds[i%len(kinds)].start(t, p.Client, p.Server, bed.Payload(i, size))
		}
		for i, p := range pairs {
			complete(t, p, waits[i])
		}
	})
}

// The clock is an idle connection with twice the timeout, which has to end later.
func TestDeadPeerIsNoticedDuringATransfer(t *testing.T) {
	t.Parallel()
	// Small Writes go on finishing after the cut, for as long as the socket takes them.
	trickle := transfer{name: "trickle", start: func(t *testing.T, a, b bed.End, data []byte) func() error {
		region := bed.Register(t, data[:2], conn.RemoteWrite)
		remote, err := b.Describe(bed.Context(t), region.Slice(1, 1))
		bed.Must(t, err)
		go func() {
			for a.Write(t.Context(), remote, 0, region.Slice(0, 1)) == nil {
				time.Sleep(20 * time.Millisecond)
			}
		}()
		return nil
	}}
	for _, tr := range append([]transfer{trickle}, transfers...) {
		onLink(t, tr.name, 20*megabit, func(t *testing.T) {
			cfg := tr.config(timeout)
			cfg.StallTimeout = time.Hour
			p := bed.Connect(t, cfg, cfg)
			clock := bed.ConnectOn(t, p.Client.Reactor(), p.Server.Reactor(), tr.config(2*timeout), tr.config(2*timeout))
			wait := tr.start(t, p.Client, p.Server, make([]byte, 32<<20))
			if wait != nil {
				carry(t, 1<<20, p)
			}

			netns.Cut(t)
			for _, ends := range [][2]bed.End{{p.Client, clock.Client}, {p.Server, clock.Server}} {
				bed.Receive(t, ends[1].Done())
				err := ends[0].Err()
				if !errors.Is(err, conn.ErrPeerSilent) {
					t.Errorf("after twice its timeout, the connection's error is %v", err)
				}
			}
			if wait != nil && !t.Failed() && wait() == nil {
				t.Error("the transfer succeeded")
			}
			bed.Idle(t, p.Client.Reactor(), p.Server.Reactor())
		})
	}
}
