//go:build linux

package failure

import (
	"sync"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/fault"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// stock follows the receives on a side's one SRQ. Closing the SRQ returns them
// all, and so would hide one that a dead QP took and never completed.
type stock struct {
	mu sync.Mutex
	// posted gives each waiting receive its place in the order of posting.
	posted map[uint64]int
	total  int
}

func watchStock(script *fault.Script) *stock {
	s := &stock{posted: map[uint64]int{}}
	script.Stocked = func(requests []verbs.ReceiveRequest) {
		s.mu.Lock()
		defer s.mu.Unlock()
		for _, r := range requests {
			s.posted[r.ID] = s.total
			s.total++
		}
	}
	script.Polled = func(c verbs.Completion) {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.posted, c.ID)
	}
	return s
}

// before counts the receives that were posted ahead of a mark and still wait.
func (s *stock) before(mark int) (waiting, total int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, place := range s.posted {
		if place < mark {
			waiting++
		}
	}
	return waiting, s.total
}

// whole has the SRQ's last user echo until every receive has had its turn. They
// are taken in order, so one that is passed over is lost.
func (s *stock) whole(t *testing.T, last bed.End) {
	t.Helper()
	_, mark := s.before(0)
	for waiting, _ := s.before(mark); waiting > 0; {
		stillEchoes(t, last)
		left, _ := s.before(mark)
		if left == waiting {
			t.Fatalf("%d receives never came back from the device", left)
		}
		waiting = left
	}
}
