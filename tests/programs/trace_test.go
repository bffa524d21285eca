//go:build linux

package programs

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

// span is the part of stdouttrace's JSON that the tests read.
type span struct {
	Name                string
	SpanContext, Parent struct{ TraceID, SpanID string }
	Status              struct{ Code, Description string }
}

type spans []span

func (all spans) named(name string) spans {
	return slices.DeleteFunc(slices.Clone(all), func(s span) bool { return s.Name != name })
}

func traceFile(t *testing.T) string {
	file := filepath.Join(t.TempDir(), "trace.json")
	bed.Must(t, os.WriteFile(file, nil, 0o600))
	return file
}

// readTrace returns the spans whose lines are complete.
func readTrace(t *testing.T, file string) (all spans) {
	t.Helper()
	text, err := os.ReadFile(file)
	bed.Must(t, err)
	for line := range bytes.Lines(text[:bytes.LastIndexByte(text, '\n')+1]) {
		var s span
		bed.Must(t, json.Unmarshal(line, &s))
		all = append(all, s)
	}
	return all
}

func TestClientStartedFirstBacksOffUntilItsServerIsUp(t *testing.T) {
	t.Parallel()
	addr := bed.VacantAddr(t, bed.Reactor(t, reactor.Config{}))
	clientFile, serverFile := traceFile(t), traceFile(t)
	client := echo(t, "client", "-addr", addr, "-n", "5", "-timeout", "10m", "-trace", clientFile).Start()
	bed.Until(t, "the client has retried twice", func() bool { return len(readTrace(t, clientFile).named("Backoff → ResolvingAddr")) >= 2 })
	server, _ := echoServer(t, "-addr", addr, "-trace", serverFile)
	process.Contains(t, client.Succeeds(), "5 messages")
	stop(server)

	dialled := readTrace(t, clientFile)
	connects, accepts := dialled.named("rdma.connect"), readTrace(t, serverFile).named("rdma.accept")
	if len(connects) != 1 || len(accepts) != 1 || accepts[0].Parent != connects[0].SpanContext {
		t.Fatalf("the two files do not hold one trace: %+v, %+v", connects, accepts)
	}
	for _, s := range dialled.named("Backoff → ResolvingAddr") {
		if s.Parent != connects[0].SpanContext {
			t.Errorf("a backoff is outside the connect span: %+v", s)
		}
	}
	process.Contains(t, dialled.named("Connecting → Flushing")[0].Status.Description, "REJECTED")
}
