//go:build linux

package failure

import (
	"errors"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// eventKinds counts those that the connection manager has, and one unknown.
const eventKinds = int32(verbs.EventTimewaitExit) + 2

// stray raises the next kind of event on each ID that reaches a stage.
type stray struct {
	// stage is a call, or the empty string for the arrival of a request.
	stage string
	// silence drops all that the provider itself says afterwards.
	silence bool
	side    side
	raised  atomic.Int32
	struck  map[verbs.ID]bool
}

func (s *stray) strike(stack *faulttest.Stack, id verbs.ID) {
	if !s.struck[id] {
		s.struck[id] = true
		stack.Inject(verbs.Event{Kind: verbs.EventKind((s.raised.Add(1) - 1) % eventKinds), ID: id})
	}
}

func (s *stray) script() faulttest.Script {
	s.struck = map[verbs.ID]bool{}
	return faulttest.Script{
		Call: func(stack *faulttest.Stack, name string, id verbs.ID) error {
			if name == s.stage {
				s.strike(stack, id)
			}
			return nil
		},
		Event: func(_ *faulttest.Stack, ev *verbs.Event) faulttest.Action {
			id := ev.ID
			if s.stage == "" && ev.Kind == verbs.EventConnectRequest {
				s.side.faults.Post(func(stack *faulttest.Stack) { s.strike(stack, id) })
			} else if s.silence && s.struck[id] {
				return faulttest.Drop
			}
			return faulttest.Pass
		},
	}
}

func TestAnyEventAtAnyStageEndsInTimeAndLeaksNothing(t *testing.T) {
	for name, stage := range map[string]struct {
		call                 string
		accepted, unanswered bool
	}{
		"resolving the address": {call: "ResolveAddr"},
		"resolving the route":   {call: "ResolveRoute"},
		"connecting":            {call: "Connect"},
		"established":           {call: "PostSend"},
		"disconnecting":         {call: "Disconnect"},
		"requested":             {accepted: true, unanswered: true},
		"waiting for a QP":      {accepted: true},
		"accepting":             {accepted: true, call: "Accept"},
		"accepted":              {accepted: true, call: "PostSend"},
	} {
		for _, silence := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s/silence=%v", name, silence), func(t *testing.T) {
				if !testenv.InGuest() {
					t.Parallel()
				}
				client, server := plainSide(t), plainSide(t)
				s := &stray{stage: stage.call, silence: silence, side: client}
				if stage.accepted {
					s.side = server
				}
				cfg := conn.Config{HandshakeTimeout: brief(150), CloseTimeout: brief(150), HeartbeatTimeout: brief(300), NoRetry: true}
				serverCfg := cfg
				if stage.unanswered {
					serverCfg.OnRequest = func(*conn.Request) {}
				}
				cfg.OnOpen = func(c *conn.Conn) { _ = c.Close() }
				dialled, accepted := countOpens(t, &cfg), countOpens(t, &serverCfg)
				ln := bed.Listen(t, server.Reactor, serverCfg)
				s.side.faults.SetScript(s.script())

				// On a busy machine some dials time out short of the stage.
				for ctx := bed.Context(t); s.raised.Load() < eventKinds; {
					var dials []*conn.Conn
					for range min(eventKinds-s.raised.Load(), int32(bed.Scale(100, 9))) {
						c, err := conn.Start(ctx, client.Reactor, ln.Addr().String(), cfg)
						bed.Must(t, err)
						dials = append(dials, c)
					}
					for _, c := range dials {
						bed.Receive(t, c.Done())
					}
					bed.Must(t, ctx.Err())
				}
				client.idle(t, 0)
				server.idle(t, 1)
				dialled.balances(t)
				accepted.balances(t)
			})
		}
	}
}

func TestAnyEventOnAListenerLeavesItListening(t *testing.T) {
	client, server := plainSide(t), plainSide(t)
	ln := bed.Listen(t, server.Reactor, echo)
	for kind := range verbs.EventKind(eventKinds) {
		server.do(t, func(s *faulttest.Stack) {
			for _, id := range s.IDs() {
				s.Inject(verbs.Event{Kind: kind, ID: id})
			}
		})
		end := dial(t, client, ln.Addr().String(), conn.Config{})
		stillEchoes(t, end)
		bed.Must(t, end.Close())
		bed.Must(t, bed.Receive(t, end.Closed))
		bed.Until(t, "only the listener is left", func() bool { return server.faults.Live().IDs == 1 })
	}
}

// withoutLastWQE makes a failed connection wait for an event that never comes.
func withoutLastWQE(script faulttest.Script) faulttest.Script {
	script.Describe = func(info *verbs.DeviceInfo) { info.Capabilities.LastWQE = true }
	script.DeviceEvent = func(_ *faulttest.Stack, ev *verbs.DeviceEvent) faulttest.Action {
		if ev.Kind == verbs.QPLastWQE {
			return faulttest.Drop
		}
		return faulttest.Pass
	}
	return script
}

func TestFailuresInAnyOrderCloseOnce(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	spoilt, message := make(chan struct{}, 1), bed.Payload(1, 100)
	client := plainSide(t)
	server := newSide(t, withoutLastWQE(faulttest.Script{Completion: func(_ *faulttest.Stack, c *verbs.Completion) faulttest.Action {
		// On siw, a frame with only a header opens the connection.
		if !isReceive(c) || int(c.Bytes) < len(message) {
			return faulttest.Pass
		}
		*c = verbs.Completion{ID: c.ID, QP: c.QP, Status: verbs.StatusRetryExceeded}
		select {
		case spoilt <- struct{}{}:
		default:
		}
		return faulttest.Hold
	}}))
	for _, order := range []string{"CDU", "CUD", "DCU", "DUC", "UCD", "UDC"} {
		p := connect(t, client, server, conn.Config{HeartbeatTimeout: -1}, conn.Config{HeartbeatTimeout: -1})
		bed.Must(t, p.Client.Send(message))
		bed.Receive(t, spoilt)
		var id verbs.ID
		server.do(t, func(s *faulttest.Stack) { id = newest(s) })
		for _, step := range order {
			server.do(t, func(s *faulttest.Stack) {
				switch step {
				case 'C':
					s.ReleaseCompletions()
				case 'D':
					s.Inject(verbs.Event{Kind: verbs.EventDisconnected, ID: id})
				case 'U':
					s.Inject(verbs.Event{Kind: verbs.EventUnreachable, ID: id})
				}
			})
		}
		bed.Receive(t, p.Server.Done())
		bed.Receive(t, p.Client.Done())
		n := len(p.Server.Closed)
		if n != 1 || len(p.Server.Messages) > 0 {
			t.Fatalf("%s: %d closes and %d messages", order, n, len(p.Server.Messages))
		}
		err := <-p.Server.Closed
		_, completion := errors.AsType[*verbs.CompletionError](err)
		_, event := errors.AsType[*verbs.CMError](err)
		if !completion && !event {
			t.Errorf("%s: the close names neither failure: %v", order, err)
		}
		bed.Must(t, p.Listener.Close())
	}
	server.idle(t, 0)
}

func TestMessagesComeBeforeADisconnectThatOvertookThem(t *testing.T) {
	const messages = 6
	for name, raw := range map[string]*conn.RawConfig{"managed": nil, "raw": {}} {
		t.Run(name, func(t *testing.T) {
			var (
				held atomic.Int32
				open atomic.Bool
			)
			client, server := plainSide(t), newSide(t, faulttest.Script{
				Completion: func(*faulttest.Stack, *verbs.Completion) faulttest.Action {
					if !open.Load() {
						return faulttest.Pass
					}
					held.Add(1)
					return faulttest.Hold
				},
				Event: func(_ *faulttest.Stack, ev *verbs.Event) faulttest.Action {
					if ev.Kind == verbs.EventTimewaitExit {
						return faulttest.Drop
					}
					return faulttest.Pass
				},
			})
			story := make(chan string, 2*messages)
			p := connect(t, client, server, conn.Config{Raw: raw}, conn.Config{
				Raw:       raw,
				OnMessage: func(_ *conn.Conn, m conn.Message) { story <- string(m.Bytes()) },
				OnClose:   func(_ *conn.Conn, err error) { story <- fmt.Sprint("closed, cleanly: ", err == nil) },
			})
			open.Store(true)
			for n := range messages {
				bed.Must(t, p.Client.Send(numbered(n)))
				bed.Until(t, "the message has arrived", func() bool { return int(held.Load()) > n })
			}
			// A managed close would wait for an answer to the messages.
			if raw == nil {
				p.Client.Abort()
			}
			bed.Must(t, p.Client.Close())
			for n := range messages {
				got := bed.Receive(t, story)
				if got != string(numbered(n)) {
					t.Fatalf("got %q in place of message %d", got, n)
				}
			}
			got := bed.Receive(t, story)
			if got != fmt.Sprint("closed, cleanly: ", raw != nil) {
				t.Errorf("after the messages came %q", got)
			}
			server.idle(t, 1)
		})
	}
}

func TestCompletionBetweenTheLastPollAndArmingIsDelivered(t *testing.T) {
	holding, slipped := false, make(chan struct{}, 1)
	server := newSide(t, faulttest.Script{
		Completion: func(*faulttest.Stack, *verbs.Completion) faulttest.Action {
			holding = true
			return faulttest.Hold
		},
		Call: func(s *faulttest.Stack, name string, _ verbs.ID) error {
			if name == "Arm" && holding {
				// The CQ is not armed yet, so this notifies nobody.
				holding = false
				s.ReleaseCompletions()
				slipped <- struct{}{}
			}
			return nil
		},
	})
	// Raw connections are silent: no heartbeat could flush the completion out.
	cfg := conn.Config{Raw: &conn.RawConfig{}}
	p := connect(t, plainSide(t), server, cfg, cfg)
	for n := range 20 {
		bed.Must(t, p.Client.Send(numbered(n)))
		bed.Receive(t, slipped)
		p.Server.Expect(t, numbered(n))
	}
	server.faults.SetScript(faulttest.Script{})
}
