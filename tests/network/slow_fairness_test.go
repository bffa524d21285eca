//go:build linux && netns

package network

import (
	"fmt"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// A connection's own messages keep their place behind its Reads, but the peer's pass the responses.
func TestThePeersSmallMessagesPassLongReads(t *testing.T) {
	t.Parallel()
	for name, reads := range map[string]int{"one": 1, "many": 40} {
		onLink(t, name, 50*megabit, func(t *testing.T) {
			const size = 32 << 20
			p := bed.Connect(t, read.config(time.Hour), read.config(time.Hour))
			remote, err := p.Server.Describe(bed.Context(t), bed.Register(t, make([]byte, size), conn.RemoteRead).All())
			bed.Must(t, err)
			sink, finished := bed.Register(t, make([]byte, size), conn.LocalWrite), make(chan error, reads)
			for range reads {
				bed.Must(t, p.Client.Post(conn.Op{Kind: conn.OpRead, Local: []conn.Slice{sink.All()}, Remote: remote, Done: func(err error) { finished <- err }}))
			}
			carry(t, 1<<20, p)

			start, began := carried(t), time.Now()
			bed.Must(t, p.Server.Send([]byte("answer")))
			p.Client.Expect(t, []byte("answer"))
			t.Logf("the message took %v, while the link carried %d bytes", time.Since(began), carried(t)-start)
			if len(finished) > 0 {
				t.Error("the message waited for a whole Read")
			}
		})
	}
}

// The slow peers' messages add up to more than MaxReassembly, and need minutes.
func TestSlowLargeMessagesDoNotHoldUpOthers(t *testing.T) {
	t.Parallel()
	for _, tr := range []transfer{split, lent} {
		for _, peers := range []int{5, 100} {
			onLink(t, fmt.Sprint(tr.name, "-", peers), 40*megabit, func(t *testing.T) {
				client, server := bed.Reactor(t, reactor.Config{}), bed.Reactor(t, reactor.Config{})
				cfg, huge := tr.config(time.Hour), bed.Register(t, make([]byte, 64<<20), 0)
				slow := make([]*bed.Pair, peers)
				for i := range slow {
					slow[i] = bed.ConnectOn(t, client, server, cfg, cfg)
				}
				other := bed.ConnectOn(t, client, server, cfg, cfg)
				for _, p := range slow {
					bed.Must(t, p.Client.Post(conn.Op{Kind: conn.OpSend, Local: []conn.Slice{huge.All()}}))
				}
				carry(t, 5<<20, slow...)

				for _, size := range []int{5000, 100_000} {
					bed.Must(t, other.Client.Send(bed.Payload(size, size)))
					other.Server.Expect(t, bed.Payload(size, size))
				}
				for i, p := range slow {
					if len(p.Server.Messages) > 0 || p.Server.Err() != nil {
						t.Fatalf("the others waited until slow peer %d had finished or failed (%v)", i, p.Server.Err())
					}
				}
			})
		}
	}
}
