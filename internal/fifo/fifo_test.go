package fifo

import (
	"math/rand/v2"
	"testing"
)

func TestOrderHoldsAcrossGrowthAndWrapping(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	q := Queue[int]{head: 1<<32 - 3, ring: make([]int, 4)}
	for in, out := 0, 0; in < 5000; {
		if q.Len() == 0 || random.IntN(5) < 3 {
			q.Push(in)
			in++
		} else {
			got := q.Pop()
			if got != out {
				t.Fatalf("got %d, want %d", got, out)
			} else {
				out++
			}
		}
		q.Trim()
		if q.Len() != in-out {
			t.Fatalf("the length is %d, want %d", q.Len(), in-out)
		}
	}
}
