package hostcheck

import (
	"fmt"
	"math"

	"github.com/rdmareactor/rdmareactor/pool"
)

// Unlimited is the locked-memory limit of a process that has none.
const Unlimited = math.MaxUint64

// Memory compares the locked-memory limit with what a default pool takes.
func (h Host) Memory() Finding {
	defaults, _ := pool.Config{}.Resolve()
	var effect string
	slab, most := uint64(defaults.SlabSize), uint64(defaults.MaxBytes)
	switch {
	case h.LockedMemory <= slab:
		effect = "too low for a connection, whose pool starts with " + Size(slab)
	case h.LockedMemory < most:
		effect = "low, since the pool alone may grow to " + Size(most)
	default:
		return Finding{Topic: TopicLockedMemory, Fact: Size(h.LockedMemory)}
	}
	return Finding{TopicLockedMemory, fmt.Sprintf("the locked-memory limit of %s is %s", Size(h.LockedMemory), effect), h.RaiseLimit()}
}

// RaiseLimit says how to get more locked memory.
func (h Host) RaiseLimit() string {
	if h.Container {
		return "raise it where the container is started, with docker's `--ulimit memlock=-1` or LimitMEMLOCK=infinity in the unit of " +
			"Kubernetes' runtime, because `ulimit -l` cannot pass the hard limit in here; CAP_IPC_LOCK lifts it, except on siw"
	}
	return "raise it with `ulimit -l unlimited`, memlock in /etc/security/limits.conf or systemd's LimitMEMLOCK=infinity; " +
		"CAP_IPC_LOCK lifts it, except on siw"
}

// Size writes a number of bytes in the largest unit that divides it.
func Size(bytes uint64) string {
	switch {
	case bytes == Unlimited:
		return "unlimited"
	case bytes == 0 || bytes%(1<<10) != 0:
		return fmt.Sprint(bytes, " B")
	case bytes%(1<<20) != 0:
		return fmt.Sprint(bytes>>10, " KiB")
	}
	return fmt.Sprint(bytes>>20, " MiB")
}
