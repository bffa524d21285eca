package debug

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/status"
	"github.com/rdmareactor/rdmareactor/fsm"
)

// match is a connection that passed the filter.
type match struct {
	serial  uint64
	reactor int
	conn    status.Connector
}

// gather asks the loops only for what they alone know: a brief of each connection,
// and then the details of one page. Filtering and sorting happen here.
func (h *handler) gather(ctx context.Context, q query) *report {
	r := &report{
		Version: reportVersion, Reactors: make([]reactorReport, len(h.probes)),
		States: map[fsm.State]int{}, Connections: []connection{},
	}
	var (
		mu      sync.Mutex
		matches []match
	)
	h.eachProbe(func(i int, p *probe) {
		own := &r.Reactors[i]
		*own = reactorReport{Index: i, Provider: p.reactor.Provider(), Status: "running"}
		conns, briefs, err := p.survey(ctx, own)
		p.explain(err, own)
		mu.Lock()
		defer mu.Unlock()
		for j, b := range briefs {
			own.Connections++
			r.Total++
			r.States[b.State]++
			if q.matches(b) {
				matches = append(matches, match{b.Serial, i, conns[j]})
			}
		}
	})

	slices.SortFunc(matches, func(a, b match) int { return cmp.Compare(a.serial, b.serial) })
	r.Matched, r.Pages = len(matches), max(1, (len(matches)+q.Limit-1)/q.Limit)
	// Connections come and go, so a page past the end is not an error.
	r.Page = min(q.Page, r.Pages)
	shown := make([][]status.Connector, len(h.probes))
	for _, m := range matches[(r.Page-1)*q.Limit : min(r.Page*q.Limit, len(matches))] {
		shown[m.reactor] = append(shown[m.reactor], m.conn)
	}

	h.eachProbe(func(i int, p *probe) {
		details, err := describe(ctx, p, shown[i], status.Connector.Connection)
		p.explain(err, &r.Reactors[i])
		mu.Lock()
		defer mu.Unlock()
		for _, d := range details {
			r.Connections = append(r.Connections, connectionOf(i, d))
		}
	})
	slices.SortFunc(r.Connections, func(a, b connection) int { return cmp.Compare(a.ID, b.ID) })
	r.Time = time.Now()
	return r
}

// eachProbe visits them all at once, so that stuck reactors share one wait.
func (h *handler) eachProbe(visit func(int, *probe)) {
	var wg sync.WaitGroup
	for i, p := range h.probes {
		wg.Go(func() { visit(i, p) })
	}
	wg.Wait()
}
