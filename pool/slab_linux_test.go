package pool

import "testing"

func TestLargeSlabStartsOnAHugePage(t *testing.T) {
	// The small slabs shift the addresses that the kernel hands out.
	for _, size := range []int{hugePage, 12 << 10, 3 * hugePage, 1 << 20, hugePage} {
		mem, err := mapSlab(size)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { unmapSlab(mem) })
		mem[0], mem[size-1] = 1, 1
		if cap(mem) != size || (size >= hugePage && addressOf(mem)%hugePage != 0) {
			t.Errorf("a slab of %d bytes has %d at %#x", size, cap(mem), addressOf(mem))
		}
	}
}
