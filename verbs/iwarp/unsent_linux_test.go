package iwarp

import (
	"testing"
	"time"
)

func TestUnsentLimitIsHighOnlyWhileTheLinkIsFast(t *testing.T) {
	const first, most = 128 << 10, 4 << 20
	var u unsentLimit
	wait := func(d time.Duration, times, want int) {
		t.Helper()
		for range times {
			before := u.bytes()
			changed := u.drained(u.filledAt.Add(d))
			if changed != (u.bytes() != before) {
				t.Fatalf("a change from %d to %d was reported as %v", before, u.bytes(), changed)
			}
		}
		if u.bytes() != want {
			t.Fatalf("the limit is %d after waits of %v; want %d", u.bytes(), d, want)
		}
	}
	wait(5*time.Millisecond, 10, first)
	wait(100*time.Microsecond, 10, most)
	wait(5*time.Millisecond, 10, most)
	wait(100*time.Millisecond, 1, first)
	wait(100*time.Microsecond, 1, 2*first)
	if u.expire(u.filledAt.Add(time.Millisecond)) || !u.expire(u.filledAt.Add(time.Minute)) || u.bytes() != first {
		t.Errorf("the limit is %d after a rest", u.bytes())
	}
}
