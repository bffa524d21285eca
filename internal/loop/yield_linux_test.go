package loop

import (
	"testing"
	"time"
)

func TestSuspensionInAYieldEndsTheYieldsOnlyBriefly(t *testing.T) {
	for took, want := range map[time.Duration]time.Duration{briefYield: 0, time.Millisecond: 100 * time.Millisecond, time.Hour: time.Second} {
		got := pauseAfterYield(took)
		if got != want {
			t.Errorf("after a yield of %v the pause is %v, want %v", took, got, want)
		}
	}
}
