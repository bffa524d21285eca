//go:build linux

package simulated

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// crowd is many connections from one reactor to one listener, which has a name.
type crowd struct {
	*site
	diallers, acceptors []*end
	// dials counts the client's requests, and frames what it has posted.
	dials, frames int
	resolverDown  bool
	clientSide    *faulttest.Provider
	dialling      *reactor.Reactor
}

func newCrowd(t *testing.T, seed uint64, transport verbs.Transport, size int, cfg conn.Config) *crowd {
	c := &crowd{site: newSite(t, seed, transport, false)}
	c.clientSide = faulttest.Wrap(c.client.rdma.Provider(), seed)
	c.watch(nil)
	c.client.faulty = verbstest.NewFaulty(c.clientSide, seed)
	for range size {
		dialler, acceptor := &end{site: c.site, name: "dialler"}, &end{site: c.site, name: "acceptor"}
		dialler.peer, acceptor.peer = acceptor, dialler
		c.diallers, c.acceptors = append(c.diallers, dialler), append(c.acceptors, acceptor)
	}
	c.dialler, c.acceptor = c.diallers[0], c.acceptors[0]
	var err error
	c.listener, err = conn.Listen(c.start(c.server), ":1", c.byNumber(cfg))
	bed.Must(t, err)
	c.dialling, cfg.Resolver = c.start(c.client), c.resolver()
	for n, dialler := range c.diallers {
		cfg.PrivateData = binary.BigEndian.AppendUint32(nil, uint32(n))
		_, err := conn.Start(context.Background(), c.dialling, "server.test.:1", dialler.configure(cfg))
		bed.Must(t, err)
	}
	c.within(time.Second, "all open", c.all(func(e *end) bool { return e.opened > 0 }))
	return c
}

// watch counts what the client does, and lets alter change its events.
func (c *crowd) watch(alter func(*faulttest.Stack, *verbs.Event) faulttest.Action) {
	c.clientSide.SetScript(faulttest.Script{
		Event:  alter,
		Posted: func(_ verbs.QP, requests []verbs.SendRequest) { c.frames += len(requests) },
		Call: func(_ *faulttest.Stack, name string, _ verbs.ID) error {
			if name == "Connect" {
				c.dials++
			}
			return nil
		},
	})
}

// byNumber passes the listener's callbacks to the end that the dialler has named.
func (c *crowd) byNumber(cfg conn.Config) conn.Config {
	of := func(k *conn.Conn) conn.Config {
		return c.acceptors[binary.BigEndian.Uint32(k.Info().PeerData)].configure(conn.Config{})
	}
	cfg.OnOpen = func(k *conn.Conn) { of(k).OnOpen(k) }
	cfg.OnResume = func(k *conn.Conn, b conn.Break) { of(k).OnResume(k, b) }
	cfg.OnClose = func(k *conn.Conn, err error) { of(k).OnClose(k, err) }
	cfg.OnMessage = func(k *conn.Conn, m conn.Message) { of(k).OnMessage(k, m) }
	return cfg
}

var errResolverDown = errors.New("the name server is down")

// resolver gives every name the server's first address.
func (c *crowd) resolver() *net.Resolver {
	return &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		if c.resolverDown {
			return nil, errResolverDown
		}
		near, far := net.Pipe()
		go answerQuery(far)
		return near, nil
	}}
}

// answerQuery speaks DNS over a stream, where a message follows its length.
func answerQuery(client net.Conn) {
	defer client.Close()
	var m dnsmessage.Message
	query := make([]byte, 512)
	n, err := client.Read(query)
	if err != nil || m.Unpack(query[2:n]) != nil {
		return
	}
	m.Response, m.RecursionAvailable, m.Additionals = true, true, nil
	q := m.Questions[0]
	if q.Type == dnsmessage.TypeA {
		m.Answers = []dnsmessage.Resource{{Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}, Body: &dnsmessage.AResource{A: ip(1).As4()}}}
	}
	reply, _ := m.Pack()
	_, _ = client.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
}

func (c *crowd) ends() []*end { return slices.Concat(c.diallers, c.acceptors) }

// all returns a condition on every end. It is cheap to ask at each step, since it looks
// again only from the first end that has not met it.
func (c *crowd) all(holds func(*end) bool) func() bool {
	rest := c.ends()
	return func() bool {
		for len(rest) > 0 && holds(rest[0]) {
			rest = rest[1:]
		}
		return len(rest) == 0
	}
}

func (c *crowd) sendAll(size int) {
	for _, e := range c.ends() {
		bed.Must(c.t, e.send(size))
	}
}

func (c *crowd) reset() { c.client.rdma.Raise(ip(3), verbs.DeviceFatal) }

func (c *crowd) finishAll() {
	c.t.Helper()
	for _, e := range c.diallers {
		_ = e.Close()
	}
	c.within(outage, "all close", c.all(func(e *end) bool { return e.closed > 0 }))
	for _, e := range c.ends() {
		if e.err != nil || !e.caughtUp() {
			c.t.Fatal(e)
		}
	}
}

var resumable = conn.Config{Resume: outage}

func onEachTransport(t *testing.T, test func(*testing.T, verbs.Transport)) {
	for _, transport := range []verbs.Transport{verbs.RoCE, verbs.IWARP} {
		t.Run(string(transport), func(t *testing.T) { test(t, transport) })
	}
}

func TestAPausedServerIsNotFloodedAndKeepsItsLinks(t *testing.T) {
	c := newCrowd(t, 1, verbs.IWARP, 200, resumable)
	c.sendAll(100)
	c.server.rdma.Freeze()
	c.dials = 0
	c.Advance(8 * time.Second)
	c.server.rdma.Thaw()
	during := c.dials
	c.within(time.Second, "all go on", c.all(func(e *end) bool { return e.caughtUp() && e.State() == fsm.Established }))
	if during > 40 || c.dials > 100 {
		t.Errorf("there were %d dials during the pause, and %d in all", during, c.dials)
	}
	c.finishAll()
}

func TestAResetDoesNotShortenResume(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport verbs.Transport) {
		c := newCrowd(t, 1, transport, 50, resumable)
		c.sendAll(3000)
		c.reset()
		// Something between the two ends refuses every dial, until just before the end.
		c.watch(func(_ *faulttest.Stack, ev *verbs.Event) faulttest.Action {
			if ev.Kind == verbs.EventEstablished {
				*ev = verbs.Event{Kind: verbs.EventRejected, ID: ev.ID, Status: verbs.RejectNoListener}
			}
			return faulttest.Pass
		})
		c.dials = 0
		c.Advance(outage - 200*time.Millisecond)
		c.watch(nil)
		if c.dials > 16*int(outage/time.Second) {
			t.Errorf("there were %d dials", c.dials)
		}
		c.finishAll()
	})
}

func TestAFailingResolverIsBypassedAndBlamed(t *testing.T) {
	c := newCrowd(t, 1, verbs.IWARP, 3, resumable)
	c.resolverDown = true
	c.reset()
	c.cut()
	c.Advance(2 * time.Second)
	c.mend()
	c.within(2*time.Second, "all resume", c.all(func(e *end) bool { return len(e.breaks) == 1 }))

	c.server.rdma.RemoveDevice(ip(1))
	c.dialler.wantEnd(2*outage, conn.ErrOutage)
	if !strings.Contains(c.dialler.err.Error(), errResolverDown.Error()) {
		t.Errorf("the error does not name the resolver: %v", c.dialler.err)
	}
}

func TestABlackHoleEndsTheConnection(t *testing.T) {
	for _, sender := range []string{"dialler", "acceptor"} {
		for _, chatty := range []bool{false, true} {
			t.Run(fmt.Sprint(sender, "/", chatty), func(t *testing.T) {
				c := newCrowd(t, 1, verbs.IWARP, 1, resumable)
				e := map[string]*end{"dialler": c.dialler, "acceptor": c.acceptor}[sender]
				c.SetConditions(c.client.rdma, c.server.rdma, verbstest.Conditions{BlackHole: 500})
				bed.Must(t, errors.Join(e.send(900), e.Close()))
				for range 30 {
					// What gets through the other way is no recovery.
					if chatty {
						bed.Must(t, e.peer.send(10))
					}
					c.Advance(time.Second)
				}
				e.wantEnd(20*time.Second, conn.ErrOutage)
				c.within(outage+20*time.Second, "the peer ends", func() bool { return e.peer.err != nil })
			})
		}
	}
}

func TestFrozenSendersHoldUpNoLargeMessage(t *testing.T) {
	const size, senders = 256 << 10, 4
	s, payload, delivered := newSite(t, 1, verbs.IWARP, false), bed.Payload(1, size), 0
	s.maxReassembly = senders * size
	_, err := conn.Listen(s.start(s.server), ":1", conn.Config{Resume: time.Hour, MaxWindow: 4, OnMessage: func(_ *conn.Conn, m conn.Message) {
		if !bytes.Equal(m.Bytes(), payload) {
			t.Error("a message has changed")
		}
		delivered++
	}})
	bed.Must(t, err)
	send := func(node *verbstest.Node) {
		c, err := conn.Dial(bed.Context(t), s.start(host{faulty: verbstest.NewFaulty(node.Provider(), 1)}), "192.0.2.1:1", conn.Config{Resume: time.Hour})
		bed.Must(t, err)
		bed.Must(t, c.Send(payload))
	}
	var frozen []*verbstest.Node
	for n := range senders {
		// Four frames go in each round trip, so this is three quarters of a message.
		node := s.AddNode(verbs.IWARP, ip(10+n))
		s.SetConditions(node, s.server.rdma, verbstest.Conditions{Delay: time.Millisecond})
		send(node)
		s.Advance(100 * time.Millisecond)
		node.Freeze()
		frozen = append(frozen, node)
	}
	send(s.client.rdma)
	if !s.RunUntil(2*time.Second, func() bool { return delivered > 0 }) || delivered != 1 {
		t.Errorf("%d messages have arrived beside the frozen ones", delivered)
	}
	s.Advance(time.Minute)
	for _, node := range frozen {
		node.Thaw()
	}
	if !s.RunUntil(10*time.Second, func() bool { return delivered == senders+1 }) {
		t.Errorf("%d messages have arrived in all", delivered)
	}
}

func TestIdleConnectionsRestAndStillNoticeACut(t *testing.T) {
	const size = 100
	onEachTransport(t, func(t *testing.T, transport verbs.Transport) {
		c := newCrowd(t, 1, transport, size, resumable)
		c.Advance(3 * time.Second)
		c.frames = 0
		c.Advance(15 * time.Second)
		// One keeps watch, with under eight frames a second, and each of the others is probed.
		if c.frames < 2*size || c.frames > 15*8+3*size {
			t.Errorf("the client has sent %d frames", c.frames)
		}
		for turn, workAfter := range []time.Duration{0, 400 * time.Millisecond} {
			c.cut()
			busy := c.diallers[size/2+turn]
			c.Advance(workAfter)
			bed.Must(t, busy.send(10))
			c.within(800*time.Millisecond-workAfter, "the busy one notices", func() bool { return busy.State() == fsm.Suspended })
			c.within(600*time.Millisecond, "the idle ones notice", c.all(func(e *end) bool { return e.name == "acceptor" || e.State() == fsm.Suspended }))
			c.mend()
			c.Advance(20 * time.Second)
		}
		// Waking up is no break.
		for range 3 {
			c.Advance(7 * time.Second)
			c.sendAll(10)
		}
		c.finishAll()
		for _, e := range c.diallers {
			if len(e.breaks) != 2 {
				t.Fatal(e)
			}
		}
	})
}
