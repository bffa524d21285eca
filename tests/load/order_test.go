//go:build linux && !race

package load

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

// scatter cuts the start of a region into three slices at random.
func scatter(random *rand.Rand, region *conn.Region, size int) []conn.Slice {
	a := 1 + random.IntN(size-2)
	b := a + 1 + random.IntN(size-a-1)
	return []conn.Slice{region.Slice(0, a), region.Slice(a, b-a), region.Slice(b, size-b)}
}

// Every operation uses the same remote bytes, so any two that swap places show.
func TestLongOperationsKeepTheirOrder(t *testing.T) {
	const rounds, most = 16, 4 << 20
	random := rand.New(rand.NewPCG(1, 2))
	target := make([]byte, most)
	var written [rounds][]byte
	arrivals := make(chan bool, rounds)
	p := bed.Connect(t, conn.Config{MaxBacklog: 1 << 30}, conn.Config{OnMessage: func(_ *conn.Conn, m conn.Message) {
		// Later Writes are shorter, so these last bytes stay as this round left them.
		round := m.Bytes()[0]
		tail := len(written[round]) - 1000
		arrivals <- bytes.Equal(target[tail:len(written[round])], written[round][tail:])
	}})
	remote := expose(t, p.Server.Conn, target)

	var ops []conn.Op
	var completions []int
	add := func(op conn.Op) {
		i := len(ops)
		op.Remote, op.Done = remote, func(err error) {
			completions[i]++
			if err != nil {
				t.Errorf("operation %d: %v", i, err)
			}
			for earlier := 0; op.Kind == conn.OpFlush && earlier < i; earlier++ {
				if completions[earlier] == 0 {
					t.Errorf("flush %d finished before operation %d", i, earlier)
				}
			}
		}
		ops, completions = append(ops, op), append(completions, 0)
	}
	var readBack [rounds][]byte
	for round := range rounds {
		size := most - round*(most/rounds) - random.IntN(1000)
		written[round], readBack[round] = bed.Payload(round, size), make([]byte, size)
		// The fence keeps this Write from changing what the last round is Reading.
		add(conn.Op{Kind: conn.OpWrite, Local: scatter(random, bed.Register(t, written[round], 0), size), Fence: true})
		add(conn.Op{Kind: conn.OpSend, Header: []byte{byte(round)}})
		add(conn.Op{Kind: conn.OpRead, Local: scatter(random, bed.Register(t, readBack[round], conn.LocalWrite), size)})
		if round%3 == 0 {
			add(conn.Op{Kind: conn.OpFlush})
		}
	}
	bed.Must(t, p.Client.Post(ops...))
	p.Finish(t)

	for round := range rounds {
		if !bed.Receive(t, arrivals) {
			t.Errorf("round %d: the message came before the Write's last bytes", round)
		}
		if !bytes.Equal(readBack[round], written[round]) {
			t.Errorf("round %d: the Read did not see the Write before it", round)
		}
	}
	for i, n := range completions {
		if n != 1 {
			t.Errorf("operation %d finished %d times", i, n)
		}
	}
}

func TestInvalidationWaitsForALongOperation(t *testing.T) {
	const size = 16 << 20
	for name, kind := range map[string]conn.OpKind{"read": conn.OpRead, "write": conn.OpWrite} {
		t.Run(name, func(t *testing.T) {
			p := bed.Connect(t, conn.Config{}, conn.Config{})
			ours, theirs := bed.Payload(1, size), bed.Payload(2, size)
			window, err := p.Server.Lend(bed.Context(t), bed.Register(t, theirs, conn.LocalWrite).All(), conn.RemoteRead|conn.RemoteWrite)
			bed.Must(t, err)
			bed.Must(t, p.Client.Post(
				conn.Op{Kind: kind, Local: []conn.Slice{bed.Register(t, ours, conn.LocalWrite).All()}, Remote: window.Descriptor()},
				conn.Op{Kind: conn.OpSend, Remote: window.Descriptor(), Invalidate: true, Fence: kind == conn.OpRead},
			))
			bed.Receive(t, window.Done())
			p.Finish(t)
			if !bytes.Equal(ours, theirs) {
				t.Error("the operation was cut short")
			}
		})
	}
}

func TestInterruptedOperationsFinishOnceBeforeOnClose(t *testing.T) {
	const count, size = 64, 16 << 20
	for name, kind := range map[string]conn.OpKind{"read": conn.OpRead, "write": conn.OpWrite, "send": conn.OpSend} {
		for who, victim := range map[string]func(*bed.Pair) bed.End{
			"we": func(p *bed.Pair) bed.End { return p.Client }, "peer": func(p *bed.Pair) bed.End { return p.Server },
		} {
			t.Run(name+"/"+who, func(t *testing.T) {
				var completions [count]int
				atClose := make(chan [count]int, 1)
				p := bed.Connect(t, conn.Config{OnClose: func(*conn.Conn, error) { atClose <- completions }}, conn.Config{OnMessage: ignore})
				remote, local := expose(t, p.Server.Conn, make([]byte, size)), bed.Register(t, make([]byte, size), conn.LocalWrite)
				ops, failures := make([]conn.Op, count), 0
				for i := range ops {
					ops[i] = conn.Op{Kind: kind, Local: []conn.Slice{local.All()}, Remote: remote, Done: func(err error) {
						completions[i]++
						if err != nil {
							failures++
						}
						victim(p).Abort()
					}}
				}
				bed.Must(t, p.Client.Post(ops...))
				counted := bed.Receive(t, atClose)
				bed.Must(t, local.Release(bed.Context(t)))
				bed.Idle(t, p.Client.Reactor(), p.Server.Reactor())
				for i, n := range counted {
					if n != 1 || completions[i] != 1 {
						t.Errorf("operation %d finished %d times before OnClose, and %d in all", i, n, completions[i])
					}
				}
				if failures == 0 {
					t.Error("no operation was interrupted")
				}
			})
		}
	}
}

func TestLongQueueDoesNotDelayHeartbeats(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	const count, size = 120, 32 << 20
	for name, kind := range map[string]conn.OpKind{"read": conn.OpRead, "write": conn.OpWrite} {
		t.Run(name, func(t *testing.T) {
			cfg := conn.Config{HeartbeatTimeout: 500 * time.Millisecond}
			// On one loop, a busy machine cannot hold up one end alone.
			r := newReactor(t)
			p := bed.ConnectOn(t, r, r, cfg, cfg)
			remote, local := expose(t, p.Server.Conn, make([]byte, size)), bed.Register(t, make([]byte, size), conn.LocalWrite)
			ops, results := make([]conn.Op, count), make(chan error, count)
			for i := range ops {
				ops[i] = conn.Op{Kind: kind, Local: []conn.Slice{local.All()}, Remote: remote, Done: func(err error) { results <- err }}
			}
			bed.Must(t, p.Client.Post(ops...))
			for range count {
				bed.Must(t, bed.Receive(t, results))
			}
			p.Finish(t)
		})
	}
}
