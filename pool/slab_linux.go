package pool

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// hugePage is the size of a transparent huge page where a page has 4 KiB.
const hugePage = 2 << 20

// mapSlab puts a slab that is large enough on huge pages, which spare an adapter
// most of its address translations.
func mapSlab(size int) ([]byte, error) {
	slack := 0
	if size%hugePage == 0 {
		slack = hugePage
	}
	start, err := unix.MmapPtr(-1, 0, nil, uintptr(size+slack), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	all := unsafe.Slice((*byte)(start), size+slack)
	if slack == 0 {
		return all, nil
	}
	skip := int(-uintptr(start) % hugePage)
	mem := all[skip : skip+size : skip+size]
	unmapSlab(all[:skip])
	unmapSlab(all[skip+size:])
	// A kernel without huge pages refuses, and the slab works all the same.
	_ = unix.Madvise(mem, unix.MADV_HUGEPAGE)
	return mem, nil
}

// unmapSlab cannot fail on what mapSlab returned.
func unmapSlab(mem []byte) {
	if len(mem) > 0 {
		_ = unix.MunmapPtr(unsafe.Pointer(&mem[0]), uintptr(len(mem)))
	}
}
