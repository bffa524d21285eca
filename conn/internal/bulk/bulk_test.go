package bulk

import "testing"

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
	b := c.Get(5000)
	b.Bytes[4999] = 1
	c.Put(b)
	c.Get(4500).Scrub()
	if b.Region().Bytes()[4999] != 0 {
		t.Error("the earlier message is within a window's reach")
	}
}
