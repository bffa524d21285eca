package iwarp

import (
	"time"

	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/sock"
)

// The limit on a socket's unsent bytes doubles, up to maxDoublings times, whenever a full
// socket has room again within quickDrain. It starts over after a wait of slowDrain, and
// when it has not been proven for proofLifetime.
const (
	maxDoublings  = 5
	quickDrain    = time.Millisecond
	slowDrain     = 20 * time.Millisecond
	proofLifetime = time.Second
)

// unsentLimit keeps a socket's queue short in time. The first limit suits a slow link, and
// would cost a fast one a third of its rate.
type unsentLimit struct {
	doublings int
	filledAt  time.Time
}

func (u *unsentLimit) bytes() int { return sock.FirstUnsent << u.doublings }

// drained follows the wait of a full socket. Like expire, it reports whether the limit has changed.
func (u *unsentLimit) drained(now time.Time) bool {
	before := u.doublings
	took := now.Sub(u.filledAt)
	if took < quickDrain {
		u.doublings = min(before+1, maxDoublings)
	} else if took > slowDrain {
		u.doublings = 0
	}
	return u.doublings != before
}

// expire comes before a write.
func (u *unsentLimit) expire(now time.Time) bool {
	if u.doublings == 0 || now.Sub(u.filledAt) < proofLifetime {
		return false
	}
	u.doublings = 0
	return true
}
