//go:build linux

package failure

import (
	"context"
	"os"
	"strconv"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

// interruptEveryThread keeps sending this process's threads the signal with which
// the runtime preempts them, until the test ends.
func interruptEveryThread(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	var sender sync.WaitGroup
	t.Cleanup(func() {
		stop()
		sender.Wait()
	})
	sender.Go(func() {
		for ctx.Err() == nil {
			threads, err := os.ReadDir("/proc/self/task")
			if err != nil {
				t.Error(err)
				return
			}
			for _, thread := range threads {
				id, _ := strconv.Atoi(thread.Name())
				_ = unix.Tgkill(os.Getpid(), id, unix.SIGURG) // The thread may have ended.
			}
		}
	})
}

// A signal makes siw drop a dial's TCP connection and begin again, and a siw
// listener dies of a connection that closes before it has been accepted.
func TestSignalsDisturbNeitherDialsNorTheirListener(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server := plainSide(t), plainSide(t)
	ln := bed.Listen(t, server.Reactor, echo)
	t.Run("interrupted", func(t *testing.T) {
		interruptEveryThread(t)
		for range 4 {
			churn(t, client, ln, 10, []byte("hello"))
		}
	})
	stillEchoes(t, dial(t, client, ln.Addr().String(), conn.Config{NoRetry: true}))
}
