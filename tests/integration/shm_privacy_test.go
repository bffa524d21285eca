//go:build linux

package integration

import (
	"bytes"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

// ringContents returns what the peer of this process's rings can see.
func ringContents(t *testing.T) []byte {
	t.Helper()
	memory, err := os.Open("/proc/self/mem")
	bed.Must(t, err)
	defer memory.Close()
	var start, end int64
	_, err = fmt.Sscanf(mappings(t)[0], "%x-%x", &start, &end)
	bed.Must(t, err)
	contents := make([]byte, end-start)
	_, err = memory.ReadAt(contents, start)
	bed.Must(t, err)
	return contents
}

func TestPlainTextOfTLSNeverLiesInARing(t *testing.T) {
	for name, c := range map[string]struct {
		encrypted bool
		resume    time.Duration
	}{"without TLS it does": {}, "TLS": {encrypted: true}, "TLS and Resume": {true, time.Minute}} {
		t.Run(name, func(t *testing.T) {
			client, server := conn.Config{Resume: c.resume}, conn.Config{Resume: c.resume, OnMessage: bed.Echo}
			if c.encrypted {
				client.TLS, server.TLS = bed.MutualTLS(t, testenv.Addr().String())
			}
			p := connect(t, client, server)
			shareBothWays(t, p)
			for _, size := range []int{64, 40_000} {
				secret := bed.Payload(-size, size)
				bed.Must(t, p.Client.Send(secret))
				p.Client.Expect(t, secret)
				visible := bytes.Contains(ringContents(t), secret[size-32:])
				if visible == c.encrypted {
					t.Errorf("a message of %d bytes is visible in shared memory: %v", size, visible)
				}
			}
			p.Finish(t)
			awaitMappings(t, 0)
		})
	}
}

// shareBothWays is share, and waits for the server too. Until that has mapped the rings,
// the client's frames still take the queue pair.
func shareBothWays(t *testing.T, p *bed.Pair) {
	t.Helper()
	share(t, p.Client)
	bed.Until(t, "the server uses shared memory", func() bool { return p.Server.Info().SharedMemory })
	echoOn(t, p.Client, 10)
}
