package bulk

import (
	"bytes"
	"testing"
)

func TestClassesWasteAtMostAQuarter(t *testing.T) {
	sizes := map[int]int{}
	for n := 1 << minShift; n <= 1<<30; n += 1 + n/37 {
		index, size := classOf(n)
		if size < n || size > n+n/4 || index >= classes || (sizes[index] != 0 && sizes[index] != size) {
			t.Fatalf("%d bytes are in class %d of %d bytes", n, index, size)
		}
		sizes[index] = size
	}
}

func TestOnlyBuffersIdleForAWholePeriodAreDropped(t *testing.T) {
	reminders := 0
	c := Cache{OnFirstIdle: func() { reminders++ }}
	idle, busy := c.Get(5000), c.Get(5000)
	region := idle.Region()
	c.Put(idle)
	c.Put(busy)
	for range 3 {
		if !c.Trim() || c.Get(4500) != busy {
			t.Fatal("a buffer in use was dropped")
		}
		c.Put(busy)
	}
	if region.Acquire() {
		t.Error("the idle buffer is still registered")
	}
	if !c.Trim() || c.Trim() || reminders != 1 {
		t.Errorf("%d bytes stay cached, after %d reminders", c.cached, reminders)
	}
}

func TestScrubLeavesNothingOfAnEarlierOwner(t *testing.T) {
	c := Cache{OnFirstIdle: func() {}}
	for _, size := range []int{1, 4500, 5000, 75_000} {
		// The backlog and the replay log fill a buffer to its capacity, and shorten it again.
		b := c.Get(size)
		copy(b.Bytes[:cap(b.Bytes)], bytes.Repeat([]byte{1}, cap(b.Bytes)))
		b.Bytes = b.Bytes[:0]
		c.Put(b)
		if c.Get(size) != b {
			t.Fatal("the buffer was not used again")
		}
		b.Scrub()
		left := bytes.Count(b.Region().Bytes(), []byte{1})
		if left != size {
			t.Errorf("%d bytes are within the reach of a window on %d", left, size)
		}
	}
}
