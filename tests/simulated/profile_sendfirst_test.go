package simulated

import (
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// siw can overlook the frame that comes right behind its reply, until more bytes come.
func TestDiallerWritesUntilItHearsTheListener(t *testing.T) {
	t.Run("managed", func(t *testing.T) { expectWritesUntilHeard(t, conn.Config{}) })
	t.Run("raw", func(t *testing.T) { expectWritesUntilHeard(t, conn.Config{Raw: new(conn.RawConfig)}) })
}

func expectWritesUntilHeard(t *testing.T, cfg conn.Config) {
	n, writes := newNetwork(t, verbs.IWARP), 0
	server := n.host(setup{script: faulttest.Script{Completion: func(*faulttest.Stack, *verbs.Completion) faulttest.Action {
		if writes == 0 {
			return faulttest.Hold
		}
		return faulttest.Pass
	}}})
	dialler := n.host(setup{script: faulttest.Script{
		Describe: func(info *verbs.DeviceInfo) { info.Capabilities.DiallerSendsFirst = true },
		Posted: func(_ verbs.QP, requests []verbs.SendRequest) {
			if requests[0].Op == verbs.OpWrite {
				writes++
			}
		},
	}})
	c := dialler.dial(server.listen(cfg), cfg)
	sent := 0
	if cfg.Raw != nil {
		// A raw dialler writes only behind a request of its application's.
		bed.Must(t, c.Send([]byte("first")))
		sent++
	}
	n.until("the dialler has written twice", func() bool { return writes == 2 })
	server.faults.Post(func(s *faulttest.Stack) { s.ReleaseCompletions() })
	n.until("what was sent has come back", func() bool { return c.received == sent })
	c.echo(64, 1)
	n.Advance(time.Minute)
	if writes > 2 {
		t.Errorf("%d Writes followed the listener's first frame", writes-2)
	}
}
