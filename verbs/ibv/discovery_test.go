//go:build rdmavm && ibverbs

package ibv_test

import (
	"math"
	"runtime"
	"slices"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
)

// mainThread runs functions on the thread whose heap lies far from all others.
var mainThread = make(chan func())

func init() { runtime.LockOSThread() }

func TestMain(m *testing.M) {
	go func() {
		m.Run()
		close(mainThread)
	}()
	for run := range mainThread {
		run()
	}
}

// Whether librdmacm goes wrong depends on the address-space layout, so the test
// also checks the distance that it needs.
func TestDevicesComeAndGoWhicheverThreadMeetsThemFirst(t *testing.T) {
	n := newNode(t)
	for _, onMain := range []bool{true, false, true} {
		testenv.RemoveDevice(t)()
		testenv.AddDevice(t)
		found := make(chan []uintptr, 1)
		meet := func() { found <- ibv.DeviceRecords() }
		if onMain {
			mainThread <- meet
		} else {
			meet()
		}
		at := <-found
		if slices.Max(at)-slices.Min(at) > math.MaxInt32 {
			t.Fatalf("librdmacm cannot sort devices at %#x", at)
		}
		pair(n, n)
		n.closeOwned()
	}
}
