//go:build linux

package failure

import (
	"sync"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// srqWatch follows the receives on a side's one SRQ. Closing the SRQ returns them
// all, and so would hide one that a dead QP took and never completed.
type srqWatch struct {
	mu      sync.Mutex
	posted  map[uint64]bool
	starved bool
}

// shareReceives gives siw SRQs too, for tests whose peers keep to their credits.
func shareReceives(info *verbs.DeviceInfo) { info.Capabilities.ReceiveLimits = true }

func watchSRQ(script *faulttest.Script) *srqWatch {
	s := &srqWatch{posted: map[uint64]bool{}}
	describe := script.Describe
	script.Describe = func(info *verbs.DeviceInfo) {
		if describe != nil {
			describe(info)
		}
		shareReceives(info)
	}
	script.PostedShared = func(requests []verbs.ReceiveRequest) bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.starved {
			return false
		}
		for _, r := range requests {
			s.posted[r.ID] = true
		}
		return true
	}
	script.Polled = func(c verbs.Completion) {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.posted, c.ID)
	}
	return s
}

// starve keeps further receives from the device, and counts those that it has.
func (s *srqWatch) starve() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.starved = true
	return len(s.posted)
}

// whole has the SRQ's last user echo until the queue is empty, and aborts it. A
// receive that is lost makes the queue run out too soon.
func (s *srqWatch) whole(t *testing.T, last bed.End) {
	t.Helper()
	defer last.Abort()
	for left := s.starve(); left > 0; left = s.starve() {
		err := last.Send(nil)
		if err != nil && s.starve() > 0 {
			t.Fatalf("%d receives never came back from the device: %v", left, err)
		}
		bed.Until(t, "a receive is taken", func() bool { return s.starve() < left || last.Err() != nil })
	}
}
