package transfer

import (
	"bufio"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

func addressOf(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

// mapsFile reports whether any of mem may be a mapping of a file.
func mapsFile(mem []byte) bool {
	maps, err := os.Open("/proc/self/maps")
	if err != nil {
		return true
	}
	defer maps.Close()
	first := uint64(addressOf(mem))
	lines := bufio.NewScanner(maps)
	for lines.Scan() {
		// START-END RIGHTS OFFSET DEVICE INODE PATH, in the order of the addresses.
		_, rest, _ := strings.Cut(lines.Text(), "-")
		endText, rest, _ := strings.Cut(rest, " ")
		end, _ := strconv.ParseUint(endText, 16, 64)
		switch {
		case end <= first:
		case !strings.Contains(rest, " 00:00 0"):
			return true
		case end >= first+uint64(len(mem)):
			return false
		}
	}
	return true
}

// loadPages starts to read every part, and then waits for each. A failure shows when
// the memory is used.
func loadPages(parts [][]byte) {
	for _, advice := range []uintptr{unix.MADV_WILLNEED, unix.MADV_POPULATE_READ} {
		for _, part := range parts {
			before := addressOf(part) % uintptr(os.Getpagesize())
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, addressOf(part)-before, before+uintptr(len(part)), advice)
		}
	}
}
