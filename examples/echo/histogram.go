package main

import (
	"math"
	"math/bits"
	"time"
)

// precision is how many bits of a duration are kept after its highest.
const precision = 7

// histogram counts durations to within 0.4%, in a fixed 57 KiB.
type histogram struct {
	buckets [(64 - precision) << precision]int64
	count   int64
}

func (h *histogram) add(d time.Duration) {
	shift := max(0, bits.Len64(uint64(d))-precision-1)
	h.buckets[shift<<precision+int(d>>shift)]++
	h.count++
}

// quantile returns the duration that a fraction q of those added do not exceed.
func (h *histogram) quantile(q float64) time.Duration {
	rank := int64(math.Ceil(q * float64(h.count)))
	i := 0
	for rank > h.buckets[i] {
		rank -= h.buckets[i]
		i++
	}
	shift := max(0, i>>precision-1)
	return time.Duration(i-shift<<precision)<<shift + 1<<shift/2
}
