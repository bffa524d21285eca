package fabric

import "time"

// entry is something that a device, the network or a worker will do.
type entry struct {
	when  time.Time
	order uint64
	run   func()
}

// schedule is a heap of entries, the earliest first.
type schedule []*entry

func (a *schedule) Len() int      { return len(*a) }
func (a *schedule) Swap(i, j int) { (*a)[i], (*a)[j] = (*a)[j], (*a)[i] }
func (a *schedule) Push(x any)    { *a = append(*a, x.(*entry)) }

func (a *schedule) Less(i, j int) bool {
	x, y := (*a)[i], (*a)[j]
	return x.when.Before(y.when) || x.when.Equal(y.when) && x.order < y.order
}

func (a *schedule) Pop() any {
	s := *a
	last := s[len(s)-1]
	s[len(s)-1], *a = nil, s[:len(s)-1]
	return last
}
