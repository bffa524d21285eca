package conn

import (
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Bounds of the period of a tick.
const (
	slowestTick = time.Second
	fastestTick = 10 * time.Millisecond
)

// ticker is one coarse timer for the links that want its period. Links count
// ticks, not time, so a loop that was held up blames no peer for it.
type ticker struct {
	period time.Duration
	timer  verbs.Timer
	links  []*link
}

// ticking is a link's place on a ticker.
type ticking struct {
	ticker *ticker
	index  int
	// stuck counts the ticks for which lastCompleted has stayed the latest.
	stuck         int
	lastCompleted uint32
}

func (l *link) start() {
	h := l.home
	period := max(fastestTick, min(l.tickPeriod(), l.conn.cfg.StallTimeout/4))
	t := h.tickers[period]
	if t == nil {
		t = &ticker{period: period}
		t.timer = h.loop.NewTimer(t.fire)
		t.timer.Reset(period)
		h.tickers[period] = t
	}
	l.ticker, l.index, t.links = t, len(t.links), append(t.links, l)
}

func (l *link) stopTicking() {
	t := l.ticker
	if t == nil {
		return
	}
	last := len(t.links) - 1
	t.links[l.index], t.links[last].index = t.links[last], l.index
	t.links[last], t.links, l.ticker = nil, t.links[:last], nil
	if last == 0 {
		t.timer.Stop()
		delete(l.home.tickers, t.period)
	}
}

// fire can range over the links, because one that fails leaves on a later job.
func (t *ticker) fire() {
	t.timer.Reset(t.period)
	for _, l := range t.links {
		if l.sending {
			l.returnChunks()
			l.watchSends()
			l.tick()
		}
	}
}

// lasted reports whether a number of ticks makes up d.
func (l *link) lasted(ticks int, d time.Duration) bool {
	return time.Duration(ticks)*l.ticker.period >= d
}

// watchSends frees the buffers that a peer which never reads would keep.
func (l *link) watchSends() {
	if l.slots.Settled() || l.slots.Completed() != l.lastCompleted {
		l.stuck, l.lastCompleted = 0, l.slots.Completed()
	} else if l.stuck++; l.lasted(l.stuck, l.conn.cfg.StallTimeout) {
		l.stalled("the peer has taken nothing that was posted")
	}
}

func (l *link) stalled(how string) {
	l.conn.fire(fsm.Timeout, fmt.Errorf("%w: %s for %v", ErrStalled, how, l.conn.cfg.StallTimeout))
}
