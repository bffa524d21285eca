package main

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func TestQuantilesAreCloseToExact(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	all := []time.Duration{0, math.MaxInt64}
	for len(all) < 1000 {
		all = append(all, time.Duration(random.Int64()>>random.IntN(63)))
	}
	var h histogram
	for _, d := range all {
		h.add(d)
	}
	slices.Sort(all)
	for i, want := range all {
		got := h.quantile((float64(i) + 0.5) / float64(len(all)))
		if (got - want).Abs() > want/250 {
			t.Errorf("rank %d is %v, want %v", i+1, got, want)
		}
	}
}
