//go:build linux

package failure

import (
	"bytes"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// load is reconnecting clients that each keep sending from a region to an echo
// server, with every operation accounted for.
type load struct {
	client, server    side
	listener          *conn.Listener
	conns             []*conn.Conn
	dialled, accepted *openCount
	// causes has why each connection of either side first ended.
	causes chan error
	// unfinished counts the operations whose Done is still due.
	unfinished atomic.Int32
}

func startLoad(t *testing.T, client, server side, host netip.Addr, cfg conn.Config) *load {
	const inFlight = 3
	count := bed.Scale(10, 3)
	l := &load{client: client, server: server, causes: make(chan error, 2*count)}
	cfg.OnClose = func(_ *conn.Conn, err error) {
		select {
		case l.causes <- err:
		default:
		}
	}
	serverCfg := cfg
	serverCfg.OnMessage = bed.Echo
	source := register(t, bed.Payload(1, 70_000), 0)
	send := func(c *conn.Conn, size int) {
		done := false
		l.unfinished.Add(1)
		if c.Post(conn.Op{Kind: conn.OpSend, Local: []conn.Slice{source.Slice(0, size)}, Done: func(error) {
			l.unfinished.Add(-1)
			if done {
				t.Error("an operation ended twice")
			}
			done = true
		}}) != nil {
			l.unfinished.Add(-1)
		}
	}
	cfg.Reconnect = true
	cfg.OnOpen = func(c *conn.Conn) {
		for _, size := range [inFlight]int{100, 10_000, 70_000} {
			send(c, size)
		}
	}
	cfg.OnMessage = func(c *conn.Conn, m conn.Message) {
		if !bytes.HasPrefix(source.Bytes(), m.Bytes()) {
			t.Error("an echo is corrupt")
		}
		send(c, len(m.Bytes()))
	}
	l.dialled, l.accepted = countOpens(t, &cfg), countOpens(t, &serverCfg)
	var err error
	l.listener, err = conn.Listen(server.Reactor, netip.AddrPortFrom(host, 0).String(), serverCfg)
	bed.Must(t, err)
	for range count {
		l.conns = append(l.conns, bed.Dial(t, client.Reactor, l.listener, cfg))
	}
	l.flows(t)
	return l
}

// flows waits until every client has had more echoes.
func (l *load) flows(t *testing.T) {
	t.Helper()
	for _, c := range l.conns {
		before := c.Stats().MessagesReceived
		bed.Until(t, "echoes come", func() bool { return c.Stats().MessagesReceived > before+3 })
	}
}

// fails waits until both ends of every connection have closed, and counts those
// that blame the device's event. The others may have received from their peer first.
func (l *load) fails(t *testing.T, event verbs.DeviceEventKind) (blamed int) {
	t.Helper()
	for range cap(l.causes) {
		err := bed.Receive(t, l.causes)
		cause, ok := errors.AsType[*verbs.DeviceError](err)
		if ok && cause.Event == event {
			blamed++
		} else if err == nil {
			t.Error("a connection ended cleanly")
		}
	}
	return blamed
}

// halts checks a load that cannot reconnect yet.
func (l *load) halts(t *testing.T) {
	t.Helper()
	l.dialled.balances(t)
	l.accepted.balances(t)
	n := l.unfinished.Load()
	if n != 0 {
		t.Errorf("%d operations outlived their connections", n)
	}
	rests(t)
}

// leavesTheDevice waits until neither side has anything on it.
func (l *load) leavesTheDevice(t *testing.T) {
	t.Helper()
	for _, s := range []side{l.client, l.server} {
		bed.Until(t, "all is released", func() bool {
			live := s.faults.Live()
			return live == faulttest.Objects{Stacks: 1, IDs: live.IDs}
		})
	}
}

func (l *load) finish(t *testing.T) {
	t.Helper()
	for _, c := range l.conns {
		bed.Must(t, c.Close())
	}
	for _, c := range l.conns {
		bed.Receive(t, c.Done())
		bed.Must(t, c.Err())
	}
	l.client.idle(t, 0)
	l.server.idle(t, 1)
}

func TestServiceResumesAfterEachKindOfDeviceLoss(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	testenv.CheckLeaks(t)
	for _, event := range []verbs.DeviceEventKind{verbs.DeviceRemoved, verbs.DeviceFatal, verbs.PortDown, verbs.AddressChanged} {
		t.Run(event.String(), func(t *testing.T) {
			l := startLoad(t, plainSide(t), plainSide(t), testenv.Addr(), conn.Config{})
			away := faulttest.Script{Call: func(_ *faulttest.Stack, name string, _ verbs.ID) error {
				if name == "Bind" || name == "ResolveAddr" {
					return syscall.ENODEV
				}
				return nil
			}}
			// Both sides learn of it at once, before either can tell the other.
			var struck sync.WaitGroup
			struck.Add(2)
			for _, s := range []side{l.client, l.server} {
				s.faults.SetScript(away)
				s.faults.Post(func(stack *faulttest.Stack) {
					lose(stack, event)
					struck.Done()
					struck.Wait()
				})
			}
			if l.fails(t, event) == 0 {
				t.Errorf("no connection names the event")
			}
			l.halts(t)
			if event != verbs.AddressChanged {
				l.leavesTheDevice(t)
			}
			l.client.faults.SetScript(faulttest.Script{})
			l.server.faults.SetScript(faulttest.Script{})
			l.flows(t)
			l.finish(t)
		})
	}
}

// lose raises what the kernel does for an event.
func lose(s *faulttest.Stack, event verbs.DeviceEventKind) {
	s.InjectDevice(verbs.DeviceEvent{Kind: event, Port: 1})
	kind, alsoOnIDs := map[verbs.DeviceEventKind]verbs.EventKind{
		verbs.DeviceRemoved: verbs.EventDeviceRemoval, verbs.AddressChanged: verbs.EventAddrChange,
	}[event]
	for _, id := range s.IDs() {
		if alsoOnIDs {
			s.Inject(verbs.Event{Kind: kind, ID: id})
		}
	}
}

func TestDeviceEventReachesOnlyTheReactorThatOwnsItsQueue(t *testing.T) {
	// Every device raises an SRQ's limit on demand. Made fatal, it shows who got it.
	script := faulttest.Script{Describe: shareReceives, DeviceEvent: func(_ *faulttest.Stack, ev *verbs.DeviceEvent) faulttest.Action {
		if ev.Kind == verbs.SRQLimit {
			ev.Kind = verbs.SRQError
		}
		return faulttest.Pass
	}}
	client, servers := plainSide(t), []side{newSide(t, script), newSide(t, script)}
	for n, owner := range servers {
		struck, spared := connect(t, client, owner, conn.Config{}, echo), connect(t, client, servers[1-n], conn.Config{}, echo)
		posted := bed.Usage(t, owner.Reactor).Posted
		owner.do(t, func(s *faulttest.Stack) {
			err := s.SRQs()[0].SetLimit(posted)
			if err != nil {
				t.Error(err)
			}
		})
		bed.Must(t, struck.Client.Send([]byte("takes a receive")))
		err := bed.Receive(t, struck.Server.Closed)
		cause, ok := errors.AsType[*verbs.DeviceError](err)
		if !ok || cause.Event != verbs.SRQError {
			t.Errorf("reactor %d: got %v", n, err)
		}
		stillEchoes(t, spared.Client)
		spared.Finish(t)
	}
}
