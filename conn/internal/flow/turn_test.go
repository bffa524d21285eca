package flow

import (
	"testing"
	"time"
)

func TestTurnEndsByTimeOrByNumber(t *testing.T) {
	for work, want := range map[time.Duration]int{0: messagesPerTurn, 5 * time.Microsecond: 112, time.Second: secondCheck} {
		var (
			turn Turn
			now  time.Duration
		)
		for range 2 {
			turn.Begin()
			for turn.Spend() || (turn.Extend(now) && turn.Spend()) {
				now += work
			}
			if turn.Delivered() != want {
				t.Errorf("a turn had %d callbacks of %v, want %d", turn.Delivered(), work, want)
			}
		}
	}
}
