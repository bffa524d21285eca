package flow

import (
	"testing"
	"time"
)

func TestHeartbeatsKeepAPeerAliveUntilTheyStop(t *testing.T) {
	for _, timeout := range []time.Duration{300 * time.Millisecond, 15 * time.Second, time.Hour} {
		watcher, peer := Liveness{Timeout: timeout, Heartbeat: timeout}, Liveness{Heartbeat: timeout}
		tick, beats := watcher.TickPeriod(time.Second), 0
		for range 10 * timeout / tick {
			beat, _ := peer.Tick(tick)
			if beat {
				beats++
				watcher.Heard()
			}
			_, silent := watcher.Tick(tick)
			if silent {
				t.Fatalf("with a timeout of %v, a peer that beats was called silent", timeout)
			}
		}
		watcher.Heard()
		for silent := false; !silent; {
			_, silent = watcher.Tick(tick)
		}
		if beats != 10*BeatsPerTimeout || watcher.Silence() > timeout || watcher.Silence() < timeout-tick {
			t.Errorf("with a timeout of %v there were %d beats, and a silence of %v was borne", timeout, beats, watcher.Silence())
		}
	}
}
