//go:build linux && rdmavm

package kernel

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// pingRuns have enough small pings for their first letter to wrap, and a few that
// take many packets.
var pingRuns = []struct{ count, size int }{{60, 64}, {3, 60001}}

func ourRping(t *testing.T, p verbs.Provider, format string, args ...any) *process.Process {
	words := strings.Fields(fmt.Sprintf(format, args...))
	return process.New(t, testenv.Example(t, "rping"), append(words, "-a", host, "-provider", p.Name())...).Start()
}

// wantSamePings compares what the two programs printed, because the stock one
// exits with 0 even after an early disconnect.
func wantSamePings(t *testing.T, client, server string, count, size int) {
	t.Helper()
	texts := func(out, prefix string) (found []string) {
		for line := range strings.Lines(out) {
			text, ok := strings.CutPrefix(line, prefix)
			if ok {
				found = append(found, strings.TrimSuffix(text, "\n"))
			}
		}
		return found
	}
	written, read := texts(client, "ping data: "), texts(server, "server ping data: ")
	if len(written) != count || !slices.Equal(written, read) {
		t.Fatalf("of %d pings the server read %d and the client got %d, or their texts differ", count, len(read), len(written))
	}
	for n, text := range written {
		if len(text) != size-1 || !strings.HasPrefix(text, fmt.Sprintf("rdma-ping-%d: ", n)) {
			t.Errorf("ping %d has %d bytes: %.80s", n, len(text), text)
		}
	}
}

func TestStockRpingClient(t *testing.T) {
	pairings(t, func(t *testing.T, p verbs.Provider) {
		for _, run := range pingRuns {
			server := ourRping(t, p, "-sVv -p0")
			port := netip.MustParseAddrPort(server.Listening()).Port()
			client := stock(t, "rping -cVv -a %s -p %d -C %d -S %d", host, port, run.count, run.size).Start()
			wantSamePings(t, client.Succeeds(), server.Succeeds(), run.count, run.size)
		}
	})
}

func TestStockRpingServer(t *testing.T) {
	pairings(t, func(t *testing.T, p verbs.Provider) {
		for _, run := range pingRuns {
			server, port := stockServer(t, "rping -sv -a %s -p %d -S %d", run.size)
			client := ourRping(t, p, "-cVv -p%d -C%d -S%d", port, run.count, run.size)
			wantSamePings(t, client.Succeeds(), server.Succeeds(), run.count, run.size)
		}
	})
}
