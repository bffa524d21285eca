//go:build linux

package transfer

import (
	"bytes"
	"errors"
	"math"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// handmade is a client whose messages the test writes.
type handmade struct {
	t       *testing.T
	conn    *conn.Conn
	answers chan message
}

func (h handmade) ask(m message) message {
	h.t.Helper()
	testbed.Must(h.t, h.conn.Send(m.encode()))
	return testbed.Receive(h.t, h.answers)
}

// dialHandmade returns a client that has the region open under handle 1.
func dialHandmade(t *testing.T, r *reactor.Reactor, s *Server, session byte) handmade {
	h := handmade{t: t, answers: make(chan message, 16)}
	var err error
	h.conn, err = conn.Dial(testbed.Context(t), r, s.Addrs()[0].String(), conn.Config{PrivateData: []byte(tag), OnMessage: func(_ *conn.Conn, m conn.Message) {
		answer, _ := parse(bytes.Clone(m.Bytes()))
		h.answers <- answer
	}})
	testbed.Must(t, err)
	h.ask(hello(uint64(session), token{session}, nil))
	h.ask(message{kind: kindOpen, id: 1, body: []byte("region")})
	return h
}

func TestMisbehavingClientLosesOnlyItsConnection(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	testenv.CheckLeaks(t)
	r := testbed.Reactor(t, reactor.Config{})
	s, err := Listen(r, []string{testenv.HostPort(0)}, ServerConfig{})
	testbed.Must(t, err)
	mem := testbed.Payload(1, 100)
	p, err := s.Publish("region", mem[:50], RegionConfig{Access: conn.RemoteRead | conn.RemoteWrite, Allow: func(Peer) conn.Access { return conn.RemoteRead }})
	testbed.Must(t, err)
	get := func(handle uint64, offset, length int) message {
		return message{kind: kindGet, ref: handle, size: 1, body: appendExtent(nil, Range{Remote: offset, Length: length})}
	}
	bystander := dialHandmade(t, r, s, 0)
	session := byte(0)
	for name, bad := range map[string][]byte{
		"nothing":           {},
		"a second Hello":    hello(0, token{}, nil).encode(),
		"a server's kind":   welcome(0).encode(),
		"keys of no region": message{kind: kindLend, id: 2}.encode(),
		"keys never lent":   message{kind: kindReturn, id: 1}.encode(),
		"a handle in use":   message{kind: kindOpen, id: 1, body: []byte("region")}.encode(),
		"a foreign handle":  get(2, 0, 1).encode(),
		"past the end":      get(1, 49, 2).encode(),
		"wrapping":          get(1, -1, 2).encode(),
		"too much":          get(1, 0, math.MaxInt32).encode(),
		"without a right":   message{kind: kindPut, ref: 1, size: 1, body: append(appendExtent(nil, Range{Length: 2}), "no"...)}.encode(),
	} {
		session++
		h := dialHandmade(t, r, s, session)
		// The bystander's connection has this number, in another session.
		h.ask(message{kind: kindFence, id: 0})
		testbed.Must(t, h.conn.Send(bad))
		testbed.Receive(t, h.conn.Done())
		if len(h.answers) > 0 {
			t.Errorf("%s was answered", name)
		}
	}

	h := dialHandmade(t, r, s, 99)
	keys, _ := h.ask(message{kind: kindLend, id: 1}).keys(50)
	if (len(keys) > 0) != h.conn.Info().Capabilities.Windows {
		t.Errorf("rights for each peer came with %d keys", len(keys))
	} else if len(keys) > 0 {
		source, err := conn.Register([]byte("no"), 0)
		testbed.Must(t, err)
		defer source.Close()
		_ = h.conn.Write(t.Context(), keys[0], 0, source.All())
		testbed.Receive(t, h.conn.Done())
	}
	got := bystander.ask(get(1, 0, 50))
	if !bytes.Equal(got.body, testbed.Payload(1, 100)[:50]) {
		t.Errorf("the bystander read %x", got.body)
	}

	// The bystander never answers the withdrawal.
	testbed.Must(t, p.Withdraw(testbed.Context(t)))
	testbed.Receive(t, bystander.conn.Done())
}

func TestMisbehavingServerFailsTheBatch(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	for name, answer := range map[string]func(id uint64) message{
		"too few bytes":    func(id uint64) message { return message{kind: kindAck, id: id, body: make([]byte, 9)} },
		"too many bytes":   func(id uint64) message { return message{kind: kindAck, id: id, body: make([]byte, 11)} },
		"an unknown slice": func(id uint64) message { return message{kind: kindAck, id: id + 1, body: make([]byte, 10)} },
		"a second Welcome": func(uint64) message { return welcome(0) },
	} {
		t.Run(name, func(t *testing.T) {
			testenv.CheckLeaks(t)
			r := testbed.Reactor(t, reactor.Config{})
			ln := testbed.Listen(t, r, conn.Config{PrivateData: append([]byte(tag), make([]byte, 16)...), OnMessage: func(c *conn.Conn, raw conn.Message) {
				m, _ := parse(raw.Bytes())
				reply, ok := map[kind]message{
					kindHello: welcome(0), kindOpen: {kind: kindGrant, code: mayRead, id: m.id, ref: 1, size: 10, body: make([]byte, versionSize)}, kindGet: answer(m.id),
				}[m.kind]
				if ok {
					_ = c.Send(reply.encode())
				}
			}})
			c, err := Dial(testbed.Context(t), r, []string{ln.Addr().String()}, ClientConfig{OutageTimeout: time.Minute, Conn: conn.Config{HeartbeatTimeout: -1}})
			testbed.Must(t, err)
			defer c.Close()
			remote, err := c.Open(testbed.Context(t), "any")
			testbed.Must(t, err)
			local, err := conn.Register(bytes.Repeat([]byte{1}, 20), conn.LocalWrite)
			testbed.Must(t, err)
			defer local.Close()
			err = remote.Read(testbed.Context(t), Batch{Local: local, Ranges: []Range{{Length: 10}}}).Wait()
			if !errors.Is(err, conn.ErrProtocol) || bytes.Contains(local.Bytes(), []byte{0}) {
				t.Errorf("got %v, and the memory is %x", err, local.Bytes())
			}
		})
	}
}
