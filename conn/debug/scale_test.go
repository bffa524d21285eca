//go:build linux

package debug

import (
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/status"
	"github.com/rdmareactor/rdmareactor/fsm"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func TestTenThousandConnectionsComeInBoundedPages(t *testing.T) {
	// Most wait for a peer that is down, which takes no descriptor or QP.
	const total, established = 10_000, 20
	r := bed.Reactor(t, reactor.Config{})
	ln, vacant := bed.Listen(t, r, conn.Config{}), bed.VacantAddr(t, r)
	awaitBackoff(t, startWaiting(t, r, vacant))
	for range total - established - 1 {
		startWaiting(t, r, vacant)
	}
	for range established / 2 {
		bed.Dial(t, r, ln, conn.Config{})
	}
	h := patient(r)
	bed.Until(t, "all have settled", func() bool {
		states := fetch(t, h, "limit=1").States
		return states[fsm.Established] == established && states[fsm.Backoff] == total-established
	})

	page := body(t, h, "page=2")
	want(t, "rows", strings.Count(page, "<details"), defaultLimit)
	wantPhrases(t, page, "51–100 of 10,000", `href="?page=3#connections" rel="next"`, `href="?page=200#connections">Last`)
	if len(page) > 128<<10 {
		t.Errorf("a page has %d bytes", len(page))
	}

	var ids []uint64
	for n := range total / maxLimit {
		for _, c := range fetch(t, h, "limit=1000&page="+strconv.Itoa(n+1)).Connections {
			ids = append(ids, c.ID)
		}
	}
	if !slices.IsSorted(ids) || len(slices.Compact(ids)) != total {
		t.Fatalf("the pages hold %d connections, or not each once and in order", len(ids))
	}
	want(t, "a page past the end", fetch(t, h, "page=999").Page, total/defaultLimit)
	want(t, "matches of a state", fetch(t, h, "state=established").Matched, established)
	wantPhrases(t, body(t, h, "state=established&limit=5"), `href="?limit=5&amp;page=2&amp;state=Established#connections"`)
	one := body(t, h, "q=%23"+strconv.FormatUint(ids[4321], 10))
	want(t, "rows for an ID", strings.Count(one, "<details open>"), 1)
}

func TestTheLoopDoesOtherWorkBetweenBatches(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{})
	run, longest := 0, 0
	_, err := describe(bed.Context(t), patient(r).probes[0], make([]status.Connector, 10_000), func(status.Connector) bool {
		run++
		if run == 1 {
			_ = r.Post(func() { run = 0 })
		}
		longest = max(longest, run)
		return true
	})
	bed.Must(t, err)
	want(t, "connections described before a waiting task ran", longest, batchSize)
}

func TestRequestsAtOnceWhileConnectionsComeAndGo(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{})
	ln, h := bed.Listen(t, r, conn.Config{OnMessage: bed.Echo}), patient(r)
	stop := make(chan struct{})
	var readers sync.WaitGroup
	defer readers.Wait()
	defer close(stop)
	for _, query := range []string{"", "format=json", "q=127"} {
		readers.Go(func() {
			for {
				select {
				case <-stop:
					return
				default:
					wantPhrases(t, get(h, query).Body.String(), "running")
				}
			}
		})
	}
	for range bed.Scale(100, 5) {
		c := bed.Dial(t, r, ln, conn.Config{})
		bed.Must(t, c.Send([]byte("hello")))
		bed.Must(t, c.Close())
		bed.Receive(t, c.Done())
		bed.Must(t, c.Err())
	}
}

// BenchmarkPage serves a loop of 10,000 established connections. It also reports
// the longest kind of task that a request puts on that loop, which holds up its traffic.
func BenchmarkPage(b *testing.B) {
	r := bed.Reactor(b, reactor.Config{})
	quiet := conn.Config{HeartbeatTimeout: -1}
	ln := bed.Listen(b, r, quiet)
	for range 5000 {
		bed.Dial(b, r, ln, quiet)
	}
	h := patient(r)
	for _, query := range []string{"format=html", "format=json", "q=127.0.0.1", "limit=1000"} {
		b.Run(query, func(b *testing.B) {
			size := 0
			for b.Loop() {
				size = len(body(b, h, query))
			}
			b.ReportMetric(float64(size), "bytes")
		})
	}

	p := h.probes[0]
	all, err := p.listMembers(b.Context())
	bed.Must(b, err)
	batches := slices.Collect(slices.Chunk(all.conns, batchSize))
	b.Run("batch", func(b *testing.B) {
		timeOnLoop(b, p, func(round int) func() {
			return func() {
				for _, c := range batches[round%len(batches)] {
					c.Connection()
				}
			}
		})
	})
}

func timeOnLoop(b *testing.B, p *probe, prepare func(round int) (task func())) {
	var took []time.Duration
	for b.Loop() {
		task := prepare(len(took))
		d, err := onLoop(b.Context(), p, func() time.Duration {
			began := time.Now()
			task()
			return time.Since(began)
		})
		bed.Must(b, err)
		took = append(took, d)
	}
	slices.Sort(took)
	b.ReportMetric(float64(took[len(took)/2].Microseconds()), "median-µs-on-loop")
}
