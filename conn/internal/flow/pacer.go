package flow

import "time"

// Bounds of the bytes that one kind of one-sided work has in flight, and of a slice.
const (
	minInFlight = 16 << 10
	maxInFlight = 16 << 20
	minSlice    = 8 << 10
	maxSlice    = 1 << 20
	// queueDelay is how long a slice should wait behind others.
	queueDelay = 10 * time.Millisecond
)

// Pacer limits the bytes of one-sided work in flight to what the link carries in a
// moment, so that heartbeats and messages never wait long behind them. It times one
// slice at a time: a quick one doubles the limit, and a slow one lowers it.
type Pacer struct {
	// limit is zero for work that is not paced.
	limit, inFlight int
	// limited means that the limit has held work back since it last changed.
	limited bool
	// base is the shortest time that a slice has taken, and most the longest allowed.
	base, most time.Duration
	// ahead counts the bytes up to the end of the slice that was posted at timedAt.
	ahead   int
	timedAt time.Time
}

// NewPacer returns one that lets a slice wait for no longer than most. The zero value
// does not pace.
func NewPacer(most time.Duration) Pacer { return Pacer{limit: minInFlight, most: most} }

// Allow returns how many of want bytes may be posted as one request now. With none
// it reports false.
func (p *Pacer) Allow(want int) (int, bool) {
	if p.limit == 0 {
		return want, true
	}
	n := min(want, max(minSlice, min(maxSlice, p.limit/4)))
	fits := p.inFlight == 0 || p.inFlight+n <= p.limit
	p.limited = p.limited || !fits || n < want
	return n, fits
}

// Posted counts a request of n bytes.
func (p *Pacer) Posted(n int, now func() time.Time) {
	p.inFlight += n
	if p.limit > 0 && p.ahead == 0 && (p.limited || n >= minSlice) {
		p.ahead, p.timedAt = p.inFlight, now()
	}
}

// Completed follows Posted, in the same order.
func (p *Pacer) Completed(n int, now func() time.Time) {
	p.inFlight -= n
	if p.ahead == 0 {
		return
	}
	p.ahead -= n
	if p.ahead > 0 {
		return
	}
	took := now().Sub(p.timedAt)
	// At the lowest limit little waits, so that is the time to measure the link anew.
	if took < p.base || p.limit == minInFlight {
		p.base = took
	}
	target := min(p.most, 2*p.base+queueDelay)
	if took > target {
		p.limit = max(minInFlight, int(int64(p.limit)*int64(target)/int64(took)))
	} else if p.limited {
		p.limit = min(maxInFlight, 2*p.limit)
	}
	p.limited = false
}
