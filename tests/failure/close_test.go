//go:build linux

package failure

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

var callbacks = []string{
	"ListenFunc", "OnRequest", "OnOpen", "OnMessage", "OnWritable", "Done", "DescribeFunc",
	"OnPeerClose", "OnClose", "Backoff", "OnDialError", "ShutdownFunc", "Post", "AfterFunc",
}

// tour takes one reactor through every callback, as far as the visitor lets it.
type tour struct {
	ctx    context.Context
	vacant string
	r      *reactor.Reactor
	ln     *conn.Listener
	conns  []*conn.Conn
	memory *conn.Region
	visit  func(callback string)
}

func (w *tour) start(t *testing.T) (dialled, accepted *openCount) {
	// Any one operation fills this backlog, even during its own callback.
	described := false
	client := conn.Config{
		MaxBacklog: 1,
		OnOpen: func(c *conn.Conn) {
			_ = c.Send([]byte("fills the backlog"))
			_ = c.Send([]byte("is refused"))
			w.visit("OnOpen")
		},
		OnWritable: func(c *conn.Conn) {
			w.visit("OnWritable")
			if described {
				described = false
				_ = c.Post(conn.Op{Kind: conn.OpFlush, Done: func(error) {
					w.visit("Done")
					_ = c.Close()
				}})
			}
		},
		OnMessage: func(c *conn.Conn, _ conn.Message) {
			_ = c.DescribeFunc(w.memory.All(), func(conn.Descriptor, error) {
				w.visit("DescribeFunc")
				described = true
			})
		},
		OnClose: func(*conn.Conn, error) {
			w.visit("OnClose")
			w.redial()
		},
	}
	server := conn.Config{
		OnRequest: func(r *conn.Request) {
			w.visit("OnRequest")
			_ = r.Accept(nil)
		},
		OnOpen: func(c *conn.Conn) { w.conns = append(w.conns, c) },
		OnMessage: func(c *conn.Conn, m conn.Message) {
			w.visit("OnMessage")
			bed.Echo(c, m)
		},
		OnPeerClose: func(c *conn.Conn) {
			w.visit("OnPeerClose")
			_ = c.Close()
		},
	}
	dialled, accepted = countOpens(t, &client), countOpens(t, &server)
	bed.Must(t, conn.ListenFunc(w.r, testenv.HostPort(0), server, func(ln *conn.Listener, err error) {
		w.ln = ln
		if err != nil {
			t.Error(err)
		} else {
			c, err := conn.Start(w.ctx, w.r, ln.Addr().String(), client)
			if err == nil {
				w.conns = append(w.conns, c)
				w.visit("ListenFunc")
			}
		}
	}))
	return dialled, accepted
}

func (w *tour) redial() {
	c, err := conn.Start(w.ctx, w.r, w.vacant, conn.Config{
		Backoff: func() backoff.BackOff {
			w.visit("Backoff")
			return &backoff.StopBackOff{}
		},
		OnDialError: func(*conn.Conn, *conn.DialError) {
			w.visit("OnDialError")
			_ = w.r.Post(func() {
				w.visit("Post")
				_, _ = w.r.AfterFunc(0, func() {
					w.visit("AfterFunc")
					w.ln.ShutdownFunc(time.Hour, func(error) { w.visit("ShutdownFunc") })
				})
			})
		},
	})
	if err == nil {
		w.conns = append(w.conns, c)
	}
}

func (w *tour) eachConn(act func(*conn.Conn)) {
	for _, c := range w.conns {
		act(c)
	}
}

func TestClosingFromInsideEveryCallbackCannotDeadlock(t *testing.T) {
	testenv.CheckLeaks(t)
	vacant := vacantAddr(t)
	closeConns := func(w *tour) { w.eachConn(func(c *conn.Conn) { _ = c.Close() }) }
	for name, closeIt := range map[string]func(*tour){
		"Close": closeConns,
		"Abort": func(w *tour) { w.eachConn((*conn.Conn).Abort) },
		"listener": func(w *tour) {
			_ = w.ln.Close()
			w.ln.ShutdownFunc(time.Hour, nil)
			closeConns(w)
		},
		"reactor": func(w *tour) {
			_ = w.r.Close()
			_ = w.ln.Close()
			closeConns(w)
		},
	} {
		for _, callback := range callbacks {
			t.Run(name+" in "+callback, func(t *testing.T) {
				w := &tour{ctx: bed.Context(t), r: plainSide(t).Reactor, vacant: vacant, memory: register(t, make([]byte, 8), conn.RemoteRead)}
				returned := make(chan []*conn.Conn, 1)
				var visited atomic.Bool
				w.visit = func(at string) {
					if at == callback && !visited.Swap(true) {
						closeIt(w)
						returned <- w.conns
					}
				}
				dialled, accepted := w.start(t)
				for _, c := range bed.Receive(t, returned) {
					bed.Receive(t, c.Done())
				}
				if name == "listener" || name == "reactor" {
					bed.Receive(t, w.ln.Done())
				}
				if name != "reactor" {
					bed.Must(t, w.r.Close())
				}
				bed.Receive(t, w.r.Done())
				dialled.balances(t)
				accepted.balances(t)
			})
		}
	}
}

// refusesEverything uses the handle of a connection that has ended.
func refusesEverything(t *testing.T, c *conn.Conn, remote conn.Descriptor) {
	t.Helper()
	ctx, local := bed.Context(t), register(t, []byte("stale"), conn.LocalWrite|conn.RemoteRead).All()
	_, describeErr := c.Describe(ctx, local)
	_, lendErr := c.Lend(ctx, local, conn.RemoteRead)
	if errors.Is(lendErr, errors.ErrUnsupported) && !c.Info().Capabilities.Windows {
		lendErr = net.ErrClosed
	}
	for call, err := range map[string]error{
		"Send": c.Send([]byte("stale")), "SendWait": c.SendWait(ctx, []byte("stale")),
		"Write": c.Write(ctx, remote, 0, local), "Read": c.Read(ctx, remote, 0, local),
		"Post": c.Post(conn.Op{Kind: conn.OpSend, Local: []conn.Slice{local}}), "Describe": describeErr, "Lend": lendErr,
	} {
		if !errors.Is(err, net.ErrClosed) {
			t.Errorf("%s gave %v", call, err)
		}
	}
	c.Pause()
	c.Resume()
	bed.Must(t, c.Close())
	c.Abort()
}

func TestClosedReactorTellsItsPeersAndFailsItsHandles(t *testing.T) {
	testenv.CheckLeaks(t)
	closing, peer := plainSide(t), plainSide(t)
	// Without heartbeats, nothing but a disconnect can tell the peer.
	cfg := conn.Config{HeartbeatTimeout: -1}
	out, in := connect(t, closing, peer, cfg, cfg), connect(t, peer, closing, cfg, cfg)
	remote := describe(t, out.Server.Conn, make([]byte, 8), conn.RemoteRead)

	bed.Must(t, closing.Close())
	for _, end := range []bed.End{out.Server, in.Client} {
		err := bed.Receive(t, end.Closed)
		if !errors.Is(err, conn.ErrPeerDisconnected) {
			t.Errorf("the peer saw %v", err)
		}
	}
	bed.Receive(t, closing.Done())
	for _, end := range []bed.End{out.Client, in.Server} {
		err := bed.Receive(t, end.Closed)
		if !errors.Is(err, reactor.ErrClosed) || !closed(end.Done()) {
			t.Errorf("a connection ended with %v", err)
		}
		refusesEverything(t, end.Conn, remote)
	}
	in.Listener.Pause()
	bed.Must(t, errors.Join(in.Listener.Close(), in.Listener.Shutdown(bed.Context(t)), closing.Close()))
	_, dialErr := conn.Dial(bed.Context(t), closing.Reactor, out.Listener.Addr().String(), cfg)
	_, listenErr := conn.Listen(closing.Reactor, testenv.HostPort(0), cfg)
	for _, err := range []error{dialErr, listenErr, closing.Post(func() {})} {
		if !errors.Is(err, reactor.ErrClosed) {
			t.Errorf("the closed reactor gave %v", err)
		}
	}
	peer.idle(t, 1)
}

func TestClosedHandleCannotReachTheHeirOfItsQP(t *testing.T) {
	var lastSend atomic.Uint64
	client, server := newSide(t, faulttest.Script{
		ReuseNumbers: true,
		Posted:       func(_ verbs.QP, requests []verbs.SendRequest) { lastSend.Store(requests[0].ID) },
	}), plainSide(t)
	// The anchor keeps the CQ, and so its table of slots, in use.
	anchor := connect(t, client, server, conn.Config{}, echo)
	identify := func(p *bed.Pair) (number uint32, slot uint16) {
		bed.Must(t, p.Client.Send([]byte("hello")))
		p.Server.Expect(t, []byte("hello"))
		client.do(t, func(s *faulttest.Stack) { number = s.QP(newest(s)).Number() })
		return number, uint16(lastSend.Load() >> 32)
	}
	old := connect(t, client, server, conn.Config{}, conn.Config{})
	oldNumber, oldSlot := identify(old)
	old.Client.Abort()
	bed.Receive(t, old.Client.Done())

	heir := connect(t, client, server, conn.Config{}, conn.Config{})
	number, slot := identify(heir)
	if number != oldNumber || slot != oldSlot {
		t.Fatalf("the new connection has QP %d in slot %d, not %d in %d", number, slot, oldNumber, oldSlot)
	}
	exposed := make([]byte, 8)
	refusesEverything(t, old.Client.Conn, describe(t, heir.Server.Conn, exposed, conn.LocalWrite|conn.RemoteRead|conn.RemoteWrite))
	bed.Must(t, heir.Client.Send([]byte("the next message")))
	heir.Server.Expect(t, []byte("the next message"))
	if string(exposed) != string(make([]byte, 8)) {
		t.Errorf("the new peer's memory holds %q", exposed)
	}
	stillEchoes(t, anchor.Client)
}
