//go:build linux

package conn_test

import (
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func TestLikelyMistakesAreLoggedOnce(t *testing.T) {
	echo := conn.Config{OnMessage: testbed.Echo}
	ignore := conn.Config{OnMessage: func(*conn.Conn, conn.Message) {}}
	with := func(cfg conn.Config, change func(*conn.Config)) conn.Config {
		change(&cfg)
		return cfg
	}
	resume := func(c *conn.Config) { c.Resume = time.Minute }
	for name, mistake := range map[string]struct {
		client, server conn.Config
		want           string
	}{
		"none":                   {ignore, echo, ""},
		"Resume on the dial":     {with(ignore, resume), echo, "its peer has not set Config.Resume"},
		"Resume on the listener": {ignore, with(echo, resume), "its peer has not set Config.Resume"},
		"no OnMessage":           {ignore, conn.Config{}, "Config.OnMessage is nil"},
		"a listener's field":     {with(ignore, func(c *conn.Config) { c.MaxConns = 5 }), echo, "Config.MaxConns has no effect on a dial"},
		"a dial's field":         {ignore, with(echo, func(c *conn.Config) { c.Reconnect = true }), "Config.Reconnect has no effect on a listener"},
	} {
		t.Run(name, func(t *testing.T) {
			var logs testbed.Logs
			r := testbed.Reactor(t, reactor.Config{Logger: logs.Logger()})
			ln := testbed.Listen(t, r, mistake.server)
			for range 2 {
				c := testbed.Dial(t, r, ln, mistake.client)
				testbed.Must(t, c.Send(nil))
				testbed.Must(t, c.Close())
				testbed.Receive(t, c.Done())
			}
			want := min(1, len(mistake.want))
			all, named := logs.Count("WARN", "Config."), logs.Count("WARN", "Config.", mistake.want)
			if all != want || named != want {
				t.Errorf("got %d warnings, of which %d say %q; want %d", all, named, mistake.want, want)
			}
		})
	}
}

func TestTimeoutWithoutAUnitIsRefused(t *testing.T) {
	r := testbed.Reactor(t, reactor.Config{})
	for _, cfg := range []conn.Config{{Resume: 30}, {HandshakeTimeout: 30}, {StallTimeout: 30}, {CloseTimeout: 30}} {
		_, err := conn.Listen(r, testenv.HostPort(0), cfg)
		if err == nil || !strings.Contains(err.Error(), "as in 30 * time.Second") {
			t.Errorf("got the error %v", err)
		}
	}
}

func TestPanicsReachTheDefaultLogger(t *testing.T) {
	r := testbed.Reactor(t, reactor.Config{})
	var logs testbed.Logs
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(logs.Logger())
	testbed.Must(t, r.Post(func() { panic("in a task") }))
	testbed.Usage(t, r)
	if logs.Count("ERROR", "in a task", "TestPanicsReachTheDefaultLogger") != 1 {
		t.Error("the panic was not logged with its stack")
	}
}
