package simulated

import (
	"errors"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// The fabric alone can make a round trip take a few of its delays of up to 2 ms.
const stall = 10 * time.Millisecond

// slowestEcho measures an established connection while its server accepts a crowd
// and then loses it.
func slowestEcho(t *testing.T, server setup) (slowest time.Duration) {
	const crowd = 1000
	opened, closed := 0, 0
	n := newNetwork(t, server.profile.Transport())
	addr := n.host(server).listen(conn.Config{OnOpen: func(*conn.Conn) { opened++ }, OnClose: func(*conn.Conn, error) { closed++ }})
	established, others := n.host(setup{}).dial(addr, conn.Config{}), n.host(setup{})
	echoUntil := func(finished func() bool) {
		for began := n.Now(); !finished(); {
			sent := n.Now()
			established.echo(64, 1)
			slowest = max(slowest, n.Now().Sub(sent))
			if sent.Sub(began) > time.Minute {
				t.Fatalf("%d connections have opened and %d closed", opened, closed)
			}
		}
	}
	var conns []*conn.Conn
	for range crowd {
		c, err := conn.Start(t.Context(), others.Reactor, addr, conn.Config{})
		bed.Must(t, err)
		conns = append(conns, c)
	}
	echoUntil(func() bool { return opened > crowd })
	for _, c := range conns {
		c.Abort()
	}
	echoUntil(func() bool { return closed >= crowd })
	t.Logf("the slowest round trip took %v", slowest)
	return slowest
}

func TestAcceptingACrowdDoesNotStallAnEstablishedConnection(t *testing.T) {
	for _, profile := range usable {
		t.Run(string(profile), func(t *testing.T) {
			slowest := slowestEcho(t, setup{profile: profile})
			if slowest > stall {
				t.Errorf("that is more than %v", stall)
			}
		})
	}
}

func TestLostDeviceEndsEveryConnectionOfACrowdWithItsCause(t *testing.T) {
	const crowd = 400
	for _, kind := range []verbs.DeviceEventKind{verbs.PortDown, verbs.DeviceFatal} {
		n, opened, told := newNetwork(t, verbs.RoCE), 0, 0
		near, server := n.host(setup{}), n.host(setup{profile: verbstest.MLX5})
		addr := server.listen(conn.Config{OnOpen: func(*conn.Conn) { opened++ }, OnClose: func(_ *conn.Conn, err error) {
			_, ok := errors.AsType[*verbs.DeviceError](err)
			if ok {
				told++
			}
		}})
		for range crowd {
			near.dial(addr, conn.Config{})
		}
		n.until("all have opened", func() bool { return opened == crowd })
		server.node.Raise(server.addr, kind)
		n.Advance(time.Second)
		if told != crowd || server.strict.Pinned() != 0 {
			t.Errorf("%v: %d connections ended with it, and %d bytes are pinned", kind, told, server.strict.Pinned())
		}
	}
}

func TestSlowCallsOnTheLoopWouldStallIt(t *testing.T) {
	slowest := slowestEcho(t, setup{profile: verbstest.MLX5, script: faulttest.Script{Blocks: true}})
	if slowest < 10*stall {
		t.Errorf("the slowest echo took %v", slowest)
	}
}

func TestBurstOfAddressEventsListsTheDevicesTwice(t *testing.T) {
	n := newNetwork(t, verbs.RoCE)
	h := n.host(setup{profile: verbstest.MLX5})
	c, listings := h.dial(n.host(setup{}).listen(conn.Config{}), conn.Config{}), 0
	h.faults.SetScript(faulttest.Script{Describe: func(*verbs.DeviceInfo) { listings++ }})
	h.faults.Post(func(s *faulttest.Stack) {
		for range 100 {
			s.InjectDevice(verbs.DeviceEvent{Kind: verbs.AddressChanged, Port: 1})
		}
	})
	n.Advance(time.Second)
	c.echo(64, 1)
	if listings != 2 {
		t.Errorf("the devices were listed %d times", listings)
	}
}
