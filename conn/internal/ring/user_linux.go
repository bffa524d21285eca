package ring

import (
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// defaultOverflowUID is the kernel's, for a process that cannot read the setting.
const defaultOverflowUID = 65534

// checkUser admits a peer that is known to run as our own user, or as one of users.
func checkUser(socket int, users []int) error {
	peer, err := unix.GetsockoptUcred(socket, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return err
	}
	uid := int(peer.Uid)
	if uid == overflowUID() && !mapsEveryUser() {
		return fmt.Errorf("the peer's user id, %d, stands for every user that our user namespace does not map", uid)
	}
	if uid != os.Geteuid() && !slices.Contains(users, uid) {
		return fmt.Errorf("the peer's user id, %d, is not in SharedMemoryUsers", uid)
	}
	return nil
}

// overflowUID returns the id that the kernel reports for a user without a mapping.
func overflowUID() int {
	text, _ := os.ReadFile("/proc/sys/kernel/overflowuid")
	uid, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return defaultOverflowUID
	}
	return uid
}

// mapsEveryUser reports whether our user namespace is known to have an id for each user.
func mapsEveryUser() bool {
	text, _ := os.ReadFile("/proc/self/uid_map")
	var mapped uint64
	for line := range strings.Lines(string(text)) {
		var inside, outside, count uint64
		_, _ = fmt.Sscan(line, &inside, &outside, &count)
		mapped += count
	}
	return mapped == math.MaxUint32
}
