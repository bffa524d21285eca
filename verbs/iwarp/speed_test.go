//go:build linux

package iwarp_test

import (
	"slices"
	"syscall"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// react has handle run on the loop for each of the end's completions.
func (e *end) react(handle func(*verbs.Completion)) {
	batch := make([]verbs.Completion, 1024)
	poll := func() {
		n, _ := e.cq.Poll(batch)
		_ = e.cq.Arm(verbs.ArmAny)
		for i := range batch[:n] {
			if batch[i].Status == verbs.StatusOK {
				handle(&batch[i])
			}
		}
	}
	e.do(func() error {
		e.notify = func() { e.loop.Schedule(loop.Poll, poll) }
		return e.cq.Arm(verbs.ArmAny)
	})
}

// traffic returns a function that makes n round trips, depth of them at a time.
// A round trip is a Read, or else a Send that the server echoes.
func traffic(client, server *end, request func(local []verbs.Segment, to *end) verbs.SendRequest, size, depth int) func(n int) {
	var toStart, toFinish int
	done := make(chan struct{}, 1)
	step := func(e, other *end) (refill, post func()) {
		m := e.register(make([]byte, size+verbs.DatagramHeaderSize), allRights)
		receives := []verbs.ReceiveRequest{{Segments: m.all()}}
		requests := []verbs.SendRequest{request(e.register(noise(size), allRights).part(0, size), other)}
		requests[0].Flags |= verbs.Signalled
		get(e.node, func() (int, error) { return e.qp.PostReceive(slices.Repeat(receives, depth)) })
		return func() { _, _ = e.qp.PostReceive(receives) }, func() { _, _ = e.qp.PostSend(requests) }
	}
	refillServer, echo := step(server, client)
	refillClient, start := step(client, server)
	server.react(func(c *verbs.Completion) {
		if c.Op == verbs.OpReceive {
			refillServer()
			echo()
		}
	})
	client.react(func(c *verbs.Completion) {
		if c.Op == verbs.OpSend {
			return
		}
		if c.Op == verbs.OpReceive {
			refillClient()
		}
		if toStart > 0 {
			toStart--
			start()
		}
		toFinish--
		if toFinish == 0 {
			done <- struct{}{}
		}
	})
	return func(n int) {
		client.loop.Post(func() {
			toStart, toFinish = max(0, n-depth), n
			for range min(n, depth) {
				start()
			}
		})
		await(client.t, done, "the traffic to finish")
	}
}

func sends(local []verbs.Segment, _ *end) verbs.SendRequest {
	return verbs.SendRequest{Segments: local}
}

func inlineSends(local []verbs.Segment, _ *end) verbs.SendRequest {
	return verbs.SendRequest{Segments: local, Flags: verbs.Inline}
}

func reads(local []verbs.Segment, to *end) verbs.SendRequest {
	return remote(verbs.OpRead, local, to.register(noise(len(local[0].Bytes)), allRights))
}

var workloads = []struct {
	name        string
	request     func([]verbs.Segment, *end) verbs.SendRequest
	size, depth int
	options     iwarp.Provider
}{
	{"Echo64B", inlineSends, 64, 1, iwarp.Provider{}},
	{"Echo64Bx64", inlineSends, 64, 64, iwarp.Provider{}},
	{"Echo4KiBx64", sends, 4 << 10, 64, iwarp.Provider{}},
	{"Read1MiB", reads, 1 << 20, 4, iwarp.Provider{}},
	{"Read1MiBWithCRC", reads, 1 << 20, 4, iwarp.Provider{CRC: true}},
}

func expectNoAllocation(t *testing.T, run func(int), n int) {
	// The test allocates a few objects itself to start a run and wait for it.
	allocs := testing.AllocsPerRun(2, func() { run(n) })
	if allocs > float64(n/5) {
		t.Errorf("%v allocations for %d round trips", allocs, n)
	}
}

func TestMessagesAllocateNothing(t *testing.T) {
	for _, w := range workloads {
		t.Run(w.name, func(t *testing.T) {
			client, server := pair(t, w.options)
			expectNoAllocation(t, traffic(client, server, w.request, w.size, w.depth), max(50, 6*w.depth))
		})
	}
	t.Run("Datagram", func(t *testing.T) {
		a, b := newNode(t, iwarp.Provider{}).endpoint(localhost), newNode(t, iwarp.Provider{}).endpoint(localhost)
		request := func(local []verbs.Segment, to *end) verbs.SendRequest {
			return verbs.SendRequest{Segments: local, To: map[*end]*end{a: b, b: a}[to].addressOf(to)}
		}
		expectNoAllocation(t, traffic(a, b, request, 64, 1), 50)
	})
}

// cpuTime covers both ends, and means something on a busy machine too.
func cpuTime() int64 {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return usage.Utime.Nano() + usage.Stime.Nano()
}

func BenchmarkLoopback(b *testing.B) {
	for _, w := range workloads {
		b.Run(w.name, func(b *testing.B) {
			client, server := pair(b, w.options)
			run := traffic(client, server, w.request, w.size, w.depth)
			b.SetBytes(int64(w.size))
			b.ReportAllocs()
			b.ResetTimer()
			before := cpuTime()
			run(b.N)
			b.ReportMetric(float64(cpuTime()-before)/float64(b.N), "cpu-ns/op")
		})
	}
}
