package testenv

import (
	"bytes"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"
)

// RemoveDevice starts deleting Device, and works only in the guest. The kernel
// finishes once every process has let go of the device, which needs an open
// stack in each that has used it; wait fails the test unless that happens. The
// device is back after the test, whether or not AddDevice is called.
func RemoveDevice(t testing.TB) (wait func()) {
	t.Helper()
	var output bytes.Buffer
	cmd := rdmaLink(t, "delete", Device())
	cmd.Stdout, cmd.Stderr = &output, &output
	err := cmd.Start()
	if err != nil {
		t.Fatal(err)
	}
	done := make(chan struct{})
	go func() {
		err = cmd.Wait()
		close(done)
	}()
	wait = func() {
		t.Helper()
		select {
		case <-done:
			if err != nil {
				t.Fatalf("%v: %v: %s", cmd, err, &output)
			}
		case <-time.After(Patience):
			t.Fatalf("%v is still waiting for a process to let go of the device", cmd)
		}
	}
	t.Cleanup(func() {
		wait()
		_, err := os.Stat("/sys/class/infiniband/" + Device())
		if err != nil {
			AddDevice(t)
		}
	})
	return wait
}

// AddDevice brings Device back after its removal has finished.
func AddDevice(t testing.TB) {
	t.Helper()
	driver := strings.TrimRight(Device(), "0123456789")
	cmd := rdmaLink(t, "add", Device(), "type", driver, "netdev", Netdev())
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v: %s", cmd, err, output)
	}
}

func rdmaLink(t testing.TB, args ...string) *exec.Cmd {
	t.Helper()
	if !InGuest() {
		t.Fatal("devices are removed and added only in the guest: use tests/vm/run")
	}
	return exec.Command("rdma", append([]string{"link"}, args...)...)
}
