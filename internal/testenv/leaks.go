package testenv

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
)

// CheckLeaks fails the test if, after its other cleanups, goroutines or
// descriptors remain that were not there at this call. Call it first, and not
// in parallel tests.
func CheckLeaks(t testing.TB) {
	t.Helper()
	startNetpoller(t)
	goroutines, before := goleak.IgnoreCurrent(), descriptors()
	t.Cleanup(func() {
		if t.Failed() {
			return
		}
		for deadline := time.Now().Add(Patience); ; time.Sleep(5 * time.Millisecond) {
			err, leaked := goleak.Find(goroutines), leakedDescriptors(before, descriptors())
			if err == nil && len(leaked) == 0 {
				return
			}
			if time.Now().After(deadline) {
				t.Errorf("leaked descriptors: %q\nleaked goroutines: %v", leaked, err)
				return
			}
		}
	})
}

// startNetpoller makes the runtime open the descriptors that it keeps for good.
func startNetpoller(t testing.TB) {
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	_, _ = r.Close(), w.Close()
}

// descriptors counts the open descriptors by what they refer to. It finds none
// on systems without /proc.
func descriptors() map[string]int {
	open := map[string]int{}
	links, _ := filepath.Glob("/proc/self/fd/*")
	for _, link := range links {
		target, err := os.Readlink(link)
		if err == nil {
			open[target]++
		}
	}
	// librdmacm keeps one context, with its event descriptor, on each device
	// that the process has used.
	for target := range open {
		if strings.HasPrefix(target, "/dev/infiniband/uverbs") && !strings.HasSuffix(target, "(deleted)") {
			open[target]--
			open["anon_inode:[infinibandevent]"]--
		}
	}
	return open
}

func leakedDescriptors(before, after map[string]int) []string {
	var leaked []string
	for target, n := range after {
		for range n - before[target] {
			leaked = append(leaked, target)
		}
	}
	slices.Sort(leaked)
	return leaked
}
