//go:build linux

package failure

import (
	"fmt"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

var echo = conn.Config{OnMessage: bed.Echo}

// side is a reactor whose provider can be made to misbehave. The test fails if
// the reactor leaves anything open when it ends.
type side struct {
	*reactor.Reactor
	faults *faulttest.Provider
}

func newSide(t *testing.T, script faulttest.Script) side {
	return newSideWith(t, script, reactor.Config{})
}

func newSideWith(t *testing.T, script faulttest.Script, cfg reactor.Config) side {
	t.Helper()
	faults := faulttest.Wrap(testenv.Provider(), 1)
	faults.SetScript(script)
	t.Cleanup(func() {
		live := faults.Live()
		if live != (faulttest.Objects{}) {
			t.Errorf("the reactor ended with %+v open", live)
		}
	})
	cfg.Provider = faults
	return side{bed.Reactor(t, cfg), faults}
}

func plainSide(t *testing.T) side { return newSide(t, faulttest.Script{}) }

// do runs act on the loop, and waits for it.
func (s side) do(t *testing.T, act func(*faulttest.Stack)) {
	t.Helper()
	done := make(chan struct{})
	s.faults.Post(func(stack *faulttest.Stack) {
		act(stack)
		close(done)
	})
	bed.Receive(t, done)
}

// idle waits, without calling the reactor, until it has nothing open but its
// listeners and what it keeps for each device. Its pool must then be whole.
func (s side) idle(t *testing.T, listeners int) {
	t.Helper()
	defer func() {
		if t.Failed() {
			t.Logf("open: %+v", s.faults.Live())
		}
	}()
	bed.Until(t, "every queue and ID is closed", func() bool {
		live := s.faults.Live()
		return live.IDs == listeners && live.QPs+live.CQs+live.SRQs+live.Windows == 0
	})
	u := bed.Usage(t, s.Reactor)
	if u.Pool.InUse != 0 || u.Posted != 0 || u.Promised != 0 {
		t.Fatalf("with no connection left, the reactor holds %+v", u)
	}
}

// newest returns the latest ID that has a QP.
func newest(s *faulttest.Stack) (found verbs.ID) {
	for _, id := range s.IDs() {
		if s.QP(id) != nil {
			found = id
		}
	}
	return found
}

func connect(t *testing.T, client, server side, clientCfg, serverCfg conn.Config) *bed.Pair {
	t.Helper()
	return bed.ConnectOn(t, client.Reactor, server.Reactor, clientCfg, serverCfg)
}

func dial(t *testing.T, from side, addr string, cfg conn.Config) bed.End {
	t.Helper()
	events := bed.Record(&cfg)
	c, err := conn.Dial(bed.Context(t), from.Reactor, addr, cfg)
	bed.Must(t, err)
	return bed.End{Conn: c, Recorder: events}
}

var echoes atomic.Int32

// stillEchoes sends a message that needs several frames.
func stillEchoes(t *testing.T, ends ...bed.End) {
	t.Helper()
	for _, end := range ends {
		message := bed.Payload(int(echoes.Add(1)), 10_000)
		bed.Must(t, end.Send(message))
		end.Expect(t, message)
	}
}

// openCount checks that a connection's opens and closes take turns.
type openCount struct{ opens, closes atomic.Int32 }

func countOpens(t *testing.T, cfg *conn.Config) *openCount {
	l, onOpen, onClose := new(openCount), cfg.OnOpen, cfg.OnClose
	cfg.OnOpen = func(c *conn.Conn) {
		if c.Value() == true {
			t.Error("a connection opened twice")
		}
		c.SetValue(true)
		l.opens.Add(1)
		if onOpen != nil {
			onOpen(c)
		}
	}
	cfg.OnClose = func(c *conn.Conn, err error) {
		if c.Value() != true {
			t.Errorf("a connection that was not open closed with %v", err)
		}
		c.SetValue(false)
		l.closes.Add(1)
		if onClose != nil {
			onClose(c, err)
		}
	}
	return l
}

func (l *openCount) balances(t *testing.T) {
	t.Helper()
	bed.Until(t, "every open has had its close", func() bool { return l.opens.Load() == l.closes.Load() })
}

func register(t *testing.T, mem []byte, access conn.Access) *conn.Region {
	t.Helper()
	r, err := conn.Register(mem, access)
	bed.Must(t, err)
	t.Cleanup(func() { _ = r.Close() })
	return r
}

// describe registers memory for the peer of c.
func describe(t *testing.T, c *conn.Conn, mem []byte, access conn.Access) conn.Descriptor {
	t.Helper()
	d, err := c.Describe(bed.Context(t), register(t, mem, access).All())
	bed.Must(t, err)
	return d
}

// vacantAddr is an address that refuses. Its port stays bound, so that no other
// program on the machine can come to listen there.
func vacantAddr(t *testing.T) string {
	t.Helper()
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	bed.Must(t, err)
	t.Cleanup(func() { _ = syscall.Close(fd) })
	bed.Must(t, syscall.Bind(fd, &syscall.SockaddrInet4{Addr: testenv.Addr().As4()}))
	bound, err := syscall.Getsockname(fd)
	bed.Must(t, err)
	return testenv.HostPort(bound.(*syscall.SockaddrInet4).Port)
}

// brief is a timeout that a test waits out.
func brief(milliseconds int) time.Duration {
	return time.Duration(bed.Scale(1, 4)*milliseconds) * time.Millisecond
}

func isReceive(c *verbs.Completion) bool {
	return c.Status == verbs.StatusOK && c.Op == verbs.OpReceive
}

func closed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

func numbered(n int) []byte { return fmt.Appendf(nil, "message %d", n) }
