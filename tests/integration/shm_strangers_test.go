//go:build linux && netns

package integration

import (
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/tests/internal/netns"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

const nobody = 65534

// wantNoSharing keeps a connection busy until its offer has failed.
func wantNoSharing(t *testing.T, addr string, users []int) {
	t.Helper()
	var logged process.Output
	cfg := on
	cfg.SharedMemoryUsers, cfg.Logger = users, slog.New(slog.NewTextHandler(&logged, &slog.HandlerOptions{Level: slog.LevelDebug}))
	e := dial(t, bed.Reactor(t, cfg), addr, conn.Config{})
	bed.Until(t, "the offer has failed", func() bool {
		echoOn(t, e, 60)
		return e.Info().SharedMemory || strings.Contains(logged.String(), "stays off shared memory")
	})
	echoOn(t, e, 100)
	if e.Info().SharedMemory || len(mappings(t)) > 0 {
		t.Error("the connection uses shared memory")
	}
}

func TestPeerInAnotherNetworkNamespaceStaysOnTheQueuePair(t *testing.T) {
	netns.Run(t, func(t *testing.T) {
		far := startEchoServer(t, netns.NewHost(t).Command(os.Args[0]), netns.FarAddr+":0")
		e := dial(t, bed.Reactor(t, on), far, conn.Config{})
		echoOn(t, e, 2000)
		if e.Info().SharedMemory {
			t.Error("the connection uses shared memory")
		}
	})
}

// Only root can start a process of another user.
func TestOnlyListedUsersShareMemory(t *testing.T) {
	dir, err := os.MkdirTemp("", "shm")
	bed.Must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	program := filepath.Join(dir, "server")
	binary, err := os.ReadFile(os.Args[0])
	bed.Must(t, err)
	bed.Must(t, os.Chmod(dir, 0o755))
	bed.Must(t, os.WriteFile(program, binary, 0o755))
	start := func(env ...string) string {
		p := process.New(t, program).Setenv(env...)
		p.Cmd.Dir, p.Cmd.SysProcAttr = dir, &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
		return startEchoServer(t, p, "127.0.0.1:0")
	}
	wary, trusting := start(), start(usersVariable+"=0")
	wantNoSharing(t, trusting, nil)
	wantNoSharing(t, wary, []int{nobody})
	cfg := on
	cfg.SharedMemoryUsers = []int{nobody}
	share(t, dial(t, bed.Reactor(t, cfg), trusting, conn.Config{}))
}
