//go:build linux

package failure

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// lateLastWQE raises the event at moments up to and past the end of the wait for it.
func lateLastWQE(server *side) faulttest.Script {
	random := rand.New(rand.NewPCG(1, 2))
	return withoutLastWQE(faulttest.Script{Call: func(s *faulttest.Stack, name string, id verbs.ID) error {
		if name == "Fail" {
			ev := verbs.DeviceEvent{Kind: verbs.QPLastWQE, QP: s.QP(id)}
			_, _ = server.AfterFunc(time.Duration(random.IntN(300))*time.Millisecond, func() { s.InjectDevice(ev) })
		}
		return nil
	}})
}

// earlyLastWQE raises it ahead of the disconnect.
func earlyLastWQE(*side) faulttest.Script {
	return withoutLastWQE(faulttest.Script{Event: func(s *faulttest.Stack, ev *verbs.Event) faulttest.Action {
		if ev.Kind == verbs.EventDisconnected {
			qp := s.QP(ev.ID)
			qp.Fail(func(err error) {
				if err == nil {
					s.InjectDevice(verbs.DeviceEvent{Kind: verbs.QPLastWQE, QP: qp})
				}
			})
		}
		return faulttest.Pass
	}})
}

func TestChurnReturnsEveryQPAndBuffer(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	testenv.CheckLeaks(t)
	for name, lastWQE := range map[string]func(*side) faulttest.Script{
		"as the device has it": func(*side) faulttest.Script { return faulttest.Script{} },
		"absent":               func(*side) faulttest.Script { return withoutLastWQE(faulttest.Script{}) },
		"late":                 lateLastWQE,
		"early":                earlyLastWQE,
	} {
		t.Run("last WQE "+name, func(t *testing.T) {
			if !testenv.InGuest() {
				t.Parallel()
			}
			client, server := plainSide(t), plainSide(t)
			script := lastWQE(&server)
			receives := watchSRQ(&script)
			// With short queues, two waves fit the anchor's CQ and SRQ.
			describe := script.Describe
			script.Describe = func(info *verbs.DeviceInfo) {
				info.Limits.QueueDepth = 16
				if describe != nil {
					describe(info)
				}
			}
			server.faults.SetScript(script)
			anchor := connect(t, client, server, conn.Config{}, echo)
			waves, wave, message := bed.Scale(8, 2), bed.Scale(125, 20), bed.Payload(1, 10_000)
			for range waves {
				churn(t, client, anchor.Listener, wave, message)
				bed.Until(t, "the wave before has gone", func() bool { return server.faults.Live().QPs <= wave+1 })
			}
			bed.Until(t, "only the anchor's QP is left", func() bool { return server.faults.Live().QPs == 1 })
			bed.Until(t, "only the anchor's SRQ is left", func() bool { return server.faults.Live().SRQs == 1 })
			receives.whole(t, anchor.Client)
			client.idle(t, 0)
			server.idle(t, 1)
		})
	}
}

// churn makes connections that send a message. Half of them wait for the echo and
// close, and the others abort while it is on its way.
func churn(t *testing.T, from side, ln *conn.Listener, count int, message []byte) {
	t.Helper()
	var conns []*conn.Conn
	for n := range count {
		c, err := conn.Start(bed.Context(t), from.Reactor, ln.Addr().String(), conn.Config{
			OnOpen: func(c *conn.Conn) { _, _ = c.Send(message), c.Send(message) },
			OnMessage: func(c *conn.Conn, m conn.Message) {
				if !bytes.Equal(m.Bytes(), message) {
					t.Error("an echo is corrupt")
				}
				_ = c.Close()
				if n%2 == 1 {
					c.Abort()
				}
			},
		})
		bed.Must(t, err)
		conns = append(conns, c)
	}
	for n, c := range conns {
		bed.Receive(t, c.Done())
		if c.Err() != nil && (n%2 == 0 || !errors.Is(c.Err(), conn.ErrAborted)) {
			t.Fatalf("connection %d ended with %v", n, c.Err())
		}
	}
}

func TestFailedConnectionsAreFreedWithoutACall(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server := plainSide(t), plainSide(t)
	cfg := conn.Config{HeartbeatTimeout: brief(1000)}
	serverCfg := cfg
	serverCfg.OnOpen = (*conn.Conn).Pause
	dialled, accepted := countOpens(t, &cfg), countOpens(t, &serverCfg)
	ln := bed.Listen(t, server.Reactor, serverCfg)
	source := register(t, make([]byte, 100_000), 0)
	for range bed.Scale(50, 5) {
		// The paused peer leaves each with frames, a loan and a backlog.
		c := bed.Dial(t, client.Reactor, ln, cfg)
		for range 20 {
			bed.Must(t, c.Post(conn.Op{Kind: conn.OpSend, Local: []conn.Slice{source.All()}}))
		}
	}
	// Some devices say nothing of a QP that fails while it has nothing posted.
	client.do(t, func(s *faulttest.Stack) {
		for _, id := range s.IDs() {
			s.QP(id).Fail(func(error) {})
		}
	})
	client.idle(t, 0)
	server.idle(t, 1)
	dialled.balances(t)
	accepted.balances(t)
	bed.Must(t, source.Release(bed.Context(t)))
}
