//go:build linux && rdmavm

package kernel

import (
	"bytes"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func TestConnectionOutlivesItsDevice(t *testing.T) {
	for name, provider := range map[string]reactor.Config{"another device": {}, "the embedded provider": {Provider: reactor.Any{RDMA: testenv.Provider()}}} {
		t.Run(name, func(t *testing.T) {
			const inFlight, size = 8, 50_000
			provider.SharedMemory = reactor.SharedMemoryOff
			cfg := conn.Config{Resume: testenv.Patience, BreakTimeout: time.Minute, HealthyAfter: time.Second}
			server := cfg
			server.OnMessage = testbed.Echo
			accepted, got := testbed.Record(&server), testbed.Record(&cfg)
			ln, err := conn.Listen(testbed.Reactor(t, provider), "0.0.0.0:0", server)
			testbed.Must(t, err)
			addr := testenv.HostPort(int(ln.Addr().Port()))
			if provider.Provider == nil {
				addr += fmt.Sprintf(",192.0.2.1:%d,198.51.100.1:%[1]d", ln.Addr().Port())
			}
			r := testbed.Reactor(t, provider)
			c, err := conn.Dial(testbed.Context(t), r, addr, cfg)
			testbed.Must(t, err)
			// A slow first attempt may lose its race. From the fallback it moves by itself.
			testbed.Until(t, "it is on the device", func() bool {
				info := c.Info()
				if info.Device != testenv.Device() && info.Fallback == nil {
					testbed.Must(t, errors.Join(c.Close(), testbed.Receive(t, got.Closed), testbed.Receive(t, accepted.Closed)))
					c, err = conn.Dial(testbed.Context(t), r, addr, cfg)
					testbed.Must(t, err)
				}
				return c.Info().Device == testenv.Device()
			})
			removed, afterwards := func() {}, 0
			for n := 0; afterwards < 4*inFlight; n++ {
				testbed.Must(t, c.Send(testbed.Payload(n, size)))
				if n >= inFlight && !bytes.Equal(testbed.Receive(t, got.Messages), testbed.Payload(n-inFlight, size)) {
					t.Fatalf("message %d has changed", n-inFlight)
				}
				if n == 2*inFlight {
					removed = testenv.RemoveDevice(t)
				} else if n > 2*inFlight && c.Info().Device != testenv.Device() {
					afterwards++
				}
			}
			removed()
			t.Logf("moved to %s on %s, with %d breaks of %v in all", c.Info().Provider, c.Info().Device, c.Stats().Breaks, c.Stats().TimeBroken)
			testbed.Must(t, errors.Join(c.Close(), testbed.Receive(t, got.Closed), testbed.Receive(t, accepted.Closed)))
		})
	}
}
