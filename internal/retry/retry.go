// Package retry holds the default schedules of retries.
package retry

import (
	"math/rand/v2"
	"time"

	"github.com/cenkalti/backoff/v4"
)

// Redial doubles from 100 ms to 5 s without end. Each delay is cut by up to half
// at random, from the loop's own source so that a simulation repeats.
func Redial(random *rand.Rand) backoff.BackOff {
	return jittered{doubling(100*time.Millisecond, 5*time.Second), random}
}

// Resolution doubles from 250 ms to 3,125 ms, for address and route resolution
// within one attempt, whose deadline ends it.
func Resolution() backoff.BackOff { return doubling(250*time.Millisecond, 3125*time.Millisecond) }

func doubling(first, most time.Duration) backoff.BackOff {
	return backoff.NewExponentialBackOff(backoff.WithInitialInterval(first), backoff.WithMaxInterval(most),
		backoff.WithMultiplier(2), backoff.WithRandomizationFactor(0), backoff.WithMaxElapsedTime(0))
}

type jittered struct {
	backoff.BackOff
	random *rand.Rand
}

func (j jittered) NextBackOff() time.Duration {
	delay := j.BackOff.NextBackOff()
	return delay - time.Duration(j.random.Int64N(int64(delay/2)))
}
