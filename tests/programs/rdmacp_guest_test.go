//go:build linux && rdmavm

package programs

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

// The link that goes is the one on the device under test.
func TestRdmacpSoftRoCEAndSIWWithOneDeleted(t *testing.T) {
	const size = 96 << 20
	other := "198.51.100.1:0"
	if testenv.OnSIW() {
		other = "192.0.2.1:0"
	}
	file, out := newFile(t, "file", size), newOut(t)
	server := commandOf(t, rdmacpWords(t, "serve", testenv.HostPort(0)+","+other, "-no-auth", file)).Start()
	p := rdmacpGet(t, server.Listening(), "-timeout", "1m", "file", out)
	reaches(t, out, 4<<20)
	testenv.RemoveDevice(t)()
	if p.Exited() {
		t.Fatal("the copy had ended before the device went")
	}
	links := copies(t, p, file, out)
	t.Log(links)
	if links[0] == 0 || links[1] == 0 {
		t.Errorf("the links carried %v", links)
	}
	process.Contains(t, p.Out.String(), "on "+testenv.Device()+"; it is down", "on rxe0", "on siw0")
	server.Signal(syscall.SIGTERM)
	server.Succeeds()
}

func TestRdmacpFileLargerThanLockedMemory(t *testing.T) {
	limited := fmt.Sprintf("ulimit -l %d; exec setpriv --bounding-set -ipc_lock", 8<<10)
	file, out := newFile(t, "file", 12<<20), newOut(t)
	server := under(t, limited, rdmacpWords(t, "serve", testenv.HostPort(0), "-no-auth", file)...)
	copies(t, under(t, limited, rdmacpWords(t, "get", server.Listening(), "-timeout", "1m", "file", out)...), file, out)
	stop(server)
}
