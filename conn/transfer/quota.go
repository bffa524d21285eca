package transfer

import (
	"cmp"
	"time"
)

const (
	minQuota = 64 << 10
	maxQuota = 32 << 20
	// slicesPerQuota keeps a link busy while its oldest slice is acknowledged.
	slicesPerQuota = 4
	// queueDelay is how long a slice should wait behind others.
	queueDelay = 40 * time.Millisecond
	// rangeCost is what a range counts for beside its bytes, so that tiny ones cannot
	// fill the connection's backlog.
	rangeCost = 512
)

// quota limits a connection's bytes in flight to what it carries in a moment. Each
// link then takes work as fast as it finishes it, they all finish a batch at about
// the same time, and a Fence or a cancellation never waits long.
type quota struct {
	limit, used int
	// fastest is the shortest time that a slice has taken.
	fastest time.Duration
	// greeting is how long the Hello and the Welcome took.
	greeting time.Duration
	// carried and busy are the bytes and the seconds of recent slices, the last of which
	// landed at landedAt.
	carried, busy float64
	landedAt      time.Time
}

// rateMemory is the weight that earlier slices keep when one lands.
const rateMemory = 0.875

func (q *quota) measure(cost int, started, now time.Time) {
	q.carried = rateMemory*q.carried + float64(cost)
	q.busy = rateMemory*q.busy + max(time.Microsecond, min(now.Sub(started), now.Sub(q.landedAt))).Seconds()
	q.landedAt = now
}

// rate is in bytes a second, and zero until a slice has landed.
func (q *quota) rate() float64 {
	if q.busy == 0 {
		return 0
	}
	return q.carried / q.busy
}

// timeFor estimates how long the link takes for some bytes, up to an hour.
func (q *quota) timeFor(bytes int64) time.Duration {
	rate := cmp.Or(q.rate(), 2*greetingSize/max(time.Microsecond, q.greeting).Seconds())
	return time.Duration(min(float64(bytes)/rate, time.Hour.Seconds()) * float64(time.Second))
}

func (q *quota) roundTrip() time.Duration { return min(q.greeting, cmp.Or(q.fastest, q.greeting)) }

func (q *quota) full() bool { return q.used >= q.limit }

func (q *quota) sliceSize() int { return min(q.limit/slicesPerQuota, maxSlice) &^ (4<<10 - 1) }

// before orders links by how full they are, and idle ones by their speed. An idle link
// always comes before a busy one, or one that has just returned would never be measured.
func (q *quota) before(other *quota) bool {
	mine, theirs := int64(q.used)*int64(other.limit), int64(other.used)*int64(q.limit)
	return mine < theirs || (mine == theirs && q.limit > other.limit)
}

// adjust doubles the limit with each round of quick slices, and halves it with each
// round of slow ones. The slice still counts as used.
func (q *quota) adjust(cost int, took time.Duration) {
	if q.fastest == 0 || took < q.fastest {
		q.fastest = took
	}
	if took > 2*q.fastest+queueDelay {
		q.limit = max(minQuota, q.limit-cost/2)
	} else if 2*q.used >= q.limit || (cost >= q.sliceSize() && took < queueDelay/slicesPerQuota) {
		q.limit = min(maxQuota, q.limit+cost)
	}
}
