//go:build linux

package failure

import (
	"bytes"
	"errors"
	"net"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func TestFrozenPeerIsDroppedAndRedialledWhenItThaws(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	testenv.CheckLeaks(t)
	client, peer := plainSide(t), startRemote(t)
	other := connect(t, client, plainSide(t), conn.Config{}, echo)
	end := dial(t, client, peer.addr, conn.Config{HeartbeatTimeout: brief(600), Reconnect: true})
	bed.Receive(t, end.Opened)
	stillEchoes(t, end)

	peer.freeze(t)
	err := bed.Receive(t, end.Closed)
	if !errors.Is(err, conn.ErrPeerSilent) {
		t.Fatalf("got %v", err)
	}
	stillEchoes(t, other.Client)
	peer.Signal(syscall.SIGCONT)
	bed.Receive(t, end.Opened)
	stillEchoes(t, end)
}

func TestFrozenPeerHoldsOneBacklogUntilTheCloseGivesUp(t *testing.T) {
	const backlog, size = 256 << 10, 3000
	client, peer := plainSide(t), startRemote(t)
	other := connect(t, client, plainSide(t), conn.Config{}, echo)
	end := dial(t, client, peer.addr, conn.Config{HeartbeatTimeout: -1, MaxBacklog: backlog, CloseTimeout: brief(100)})
	peer.freeze(t)

	taken := 0
	for range 10 {
		for end.Send(make([]byte, size)) == nil {
			taken += size
		}
		stillEchoes(t, other.Client)
	}
	// The peer's first credits, of which there are at most 8, have gone out.
	if taken < backlog || taken > backlog+9*size {
		t.Errorf("Send took %d bytes for a backlog of %d", taken, backlog)
	}
	bed.Must(t, end.Close())
	err := bed.Receive(t, end.Closed)
	if !errors.Is(err, conn.ErrCloseTimeout) {
		t.Errorf("got %v", err)
	}
	other.Finish(t)
	client.idle(t, 0)
}

func TestTinyPoolIsWholeAfterPeersAreKilledInMidTransfer(t *testing.T) {
	testenv.CheckLeaks(t)
	const buffers, conns = 64, 3
	var script faulttest.Script
	receives := watchSRQ(&script)
	client := newSideWith(t, script, reactor.Config{Pool: pool.Config{MaxBytes: buffers * 4096}})
	anchor := connect(t, client, plainSide(t), conn.Config{MaxWindow: 4}, echo)
	message := bed.Payload(1, 100_000)
	for round := range bed.Scale(20, 4) {
		peer := startRemote(t)
		var echoed atomic.Int32
		cfg := conn.Config{MaxWindow: 8, NoRetry: true, OnMessage: func(c *conn.Conn, m conn.Message) {
			echoed.Add(1)
			if !bytes.Equal(m.Bytes(), message[:len(m.Bytes())]) {
				t.Error("an echo is corrupt")
			}
			bed.Echo(c, m)
		}}
		var ends []bed.End
		for range conns {
			ends = append(ends, dial(t, client, peer.addr, cfg))
		}
		for _, end := range ends {
			// One is split, and one goes by Read where it can.
			bed.Must(t, errors.Join(end.Send(message[:30_000]), end.Send(message)))
		}
		bed.Until(t, "messages are circling", func() bool { return int(echoed.Load()) > round })
		peer.Signal(syscall.SIGKILL)
		for _, end := range ends {
			err := bed.Receive(t, end.Closed)
			if !errors.Is(err, net.ErrClosed) {
				t.Fatalf("round %d ended with %v", round, err)
			}
		}
	}
	receives.whole(t, anchor.Client)
	client.idle(t, 0)
	u := bed.Usage(t, client.Reactor)
	if u.Pool.Buffers != buffers {
		t.Errorf("the pool is %+v", u.Pool)
	}
}
