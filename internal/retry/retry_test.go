package retry

import (
	"math/rand/v2"
	"testing"
	"time"
)

func TestRedialGrowsWithJitterToItsCap(t *testing.T) {
	delays, seen := Redial(rand.New(rand.NewPCG(1, 2))), map[time.Duration]bool{}
	for i := range 50 {
		most := min(100*time.Millisecond<<min(i, 10), 5*time.Second)
		delay := delays.NextBackOff()
		if delay > most || delay < most/2 || seen[delay] {
			t.Fatalf("delay %d is %v, want a new one up to %v", i, delay, most)
		}
		seen[delay] = true
	}
}

func TestResolutionDoublesToItsCap(t *testing.T) {
	delays := Resolution()
	for _, want := range []time.Duration{250, 500, 1000, 2000, 3125, 3125} {
		if got := delays.NextBackOff(); got != want*time.Millisecond {
			t.Fatalf("got %v, want %d ms", got, want)
		}
	}
}
