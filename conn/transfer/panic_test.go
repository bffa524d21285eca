//go:build linux

package transfer_test

import (
	"context"
	"log/slog"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
)

// logLines passes on what a logger writes.
type logLines chan string

func (l logLines) Write(p []byte) (int, error) {
	l <- string(p)
	return len(p), nil
}

func TestCallbackThatDoesNotReturn(t *testing.T) {
	for how, fail := range map[string]func(){"panicked": func() { panic("as the test asked") }, "Goexit": runtime.Goexit} {
		t.Run(how, func(t *testing.T) {
			failIf := func(asked bool) {
				if asked {
					fail()
				}
			}
			var s setup
			var notices atomic.Int32
			log := make(logLines, 100)
			s.serverSide.Logger = slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelError}))
			s.server.Prepare = func(_ context.Context, _ transfer.Peer, name string) error {
				failIf(name == "unprepared")
				return nil
			}
			s.server.OnNotice = func(_ transfer.Peer, notice []byte) {
				notices.Add(1)
				failIf(len(notice) > 0)
			}
			s.server.OnGone = func(transfer.Peer) { fail() }
			b := newBed(t, s)
			logged := func() {
				t.Helper()
				line := testbed.Receive(t, log)
				if !strings.Contains(line, how) || !strings.Contains(line, "panic_test.go") {
					t.Errorf("the log has %s", line)
				}
			}
			reported := func(err error) {
				t.Helper()
				wantError(t, err, conn.ErrPanic)
				logged()
			}
			_, err := b.client.Open(t.Context(), "unprepared")
			reported(err)
			b.publish("guarded", nil, transfer.RegionConfig{Allow: func(transfer.Peer) conn.Access {
				fail()
				return readWrite
			}})
			_, err = b.client.Open(t.Context(), "guarded")
			reported(err)
			_, err = b.client.List(t.Context(), "")
			reported(err)

			remote := b.share(nil, transfer.RegionConfig{})
			bad, good := remote.Write(t.Context(), transfer.Batch{Notice: []byte("bad")}), remote.Write(t.Context(), transfer.Batch{Notice: []byte{}})
			reported(outcome(t, bad))
			succeeds(t, good)
			if notices.Load() != 2 {
				t.Errorf("2 notices made %d calls", notices.Load())
			}
			testbed.Must(t, b.client.Close())
			logged()
		})
	}
}
