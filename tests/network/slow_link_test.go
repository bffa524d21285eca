//go:build linux && netns

package network

import (
	"flag"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/tests/internal/netns"
)

const megabit = 1_000_000

func TestMain(m *testing.M) {
	// The tests wait for their links, not for a core.
	_ = flag.Set("test.parallel", "24")
	m.Run()
}

// onLink runs a parallel subtest on a link of its own.
func onLink(t *testing.T, name string, bitsPerSecond int, body func(*testing.T)) {
	t.Run(name, func(t *testing.T) {
		t.Parallel()
		netns.Run(t, func(t *testing.T) {
			netns.Limit(t, bitsPerSecond)
			body(t)
		})
	})
}

// carried returns how many bytes have crossed the link, headers included.
func carried(t *testing.T) int {
	table, err := os.ReadFile("/proc/self/net/dev")
	bed.Must(t, err)
	_, row, _ := strings.Cut(string(table), " lo:")
	n, err := strconv.Atoi(strings.Fields(row)[0])
	bed.Must(t, err)
	return n
}

// carry waits until the link has carried more bytes, with every pair alive.
func carry(t *testing.T, bytes int, pairs ...*bed.Pair) {
	t.Helper()
	ticker := time.NewTicker(50 * time.Millisecond)
	defer ticker.Stop()
	start, began := carried(t), time.Now()
	for ; carried(t)-start < bytes; <-ticker.C {
		for _, p := range pairs {
			if p.Client.Err() != nil || p.Server.Err() != nil {
				t.Fatalf("the connection ended after %v and %d bytes\nclient: %v\nserver: %v", time.Since(began), carried(t)-start, p.Client.Err(), p.Server.Err())
			}
		}
		if time.Since(began) > 2*time.Minute {
			t.Fatalf("the link has carried only %d of %d bytes", carried(t)-start, bytes)
		}
	}
}
