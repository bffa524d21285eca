//go:build linux

package integration

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// The frame of docs/protocol.md.
const (
	headerSize = 12
	kindFin    = 5
	flagFinAck = 4
)

// relay stands between two managed ends, with a raw connection to each.
type relay struct {
	// change gets each frame, and returns what to pass on. With nil the relay hangs up.
	change func(frame []byte, fromClient bool) []byte

	mu          sync.Mutex
	seen        []byte
	front, back *conn.Conn
}

func (y *relay) pass(m conn.Message, fromClient bool) {
	y.mu.Lock()
	defer y.mu.Unlock()
	y.seen = append(y.seen, m.Bytes()...)
	frame := y.change(bytes.Clone(m.Bytes()), fromClient)
	switch {
	case frame == nil:
		y.front.Abort()
	case fromClient:
		_ = y.back.Send(frame)
	default:
		_ = y.front.Send(frame)
	}
}

func (y *relay) connect(t *testing.T, client, server conn.Config) *bed.Pair {
	p := &bed.Pair{Client: bed.End{Recorder: bed.Record(&client)}, Server: bed.End{Recorder: bed.Record(&server)}}
	r, raw := bed.Reactor(t, reactor.Config{SharedMemory: reactor.SharedMemoryOff}), &conn.RawConfig{ReceiveDepth: 300}
	p.Listener = bed.Listen(t, r, server)
	ln := bed.Listen(t, r, conn.Config{
		Raw: raw, OnOpen: func(c *conn.Conn) { y.front = c }, OnClose: func(*conn.Conn, error) { _ = y.back.Close() },
		OnMessage: func(_ *conn.Conn, m conn.Message) { y.pass(m, true) },
		OnRequest: func(request *conn.Request) {
			y.back, _ = conn.Start(context.Background(), r, p.Listener.Addr().String(), conn.Config{
				Raw: raw, PrivateData: request.PrivateData(), OnOpen: func(c *conn.Conn) { _ = request.Accept(c.Info().PeerData) },
				OnMessage: func(_ *conn.Conn, m conn.Message) { y.pass(m, false) }, OnClose: func(*conn.Conn, error) { _ = y.front.Close() },
			})
		},
	})
	var err error
	p.Client.Conn, err = conn.Dial(bed.Context(t), r, ln.Addr().String(), client)
	bed.Must(t, err)
	p.Server.Conn = bed.Receive(t, p.Server.Opened)
	return p
}

func TestRelayFindsNoPlainText(t *testing.T) {
	secret := []byte("the launch code")
	for _, encrypted := range []bool{false, true} {
		client, server := configs(t)
		server.OnMessage = bed.Echo
		if !encrypted {
			// A relay cannot pass on a Read.
			client, server = conn.Config{ReadThreshold: -1}, conn.Config{ReadThreshold: -1, OnMessage: bed.Echo}
		}
		y := &relay{change: func(frame []byte, _ bool) []byte { return frame }}
		p := y.connect(t, client, server)
		for _, message := range [][]byte{secret, bytes.Repeat(secret, 10_000)} {
			bed.Must(t, p.Client.Send(message))
			p.Client.Expect(t, message)
		}
		y.mu.Lock()
		if bytes.Contains(y.seen, secret) == encrypted || len(y.seen) < 300_000 {
			t.Errorf("with TLS %v, the relay's %d bytes have the text %d times", encrypted, len(y.seen), bytes.Count(y.seen, secret))
		}
		y.mu.Unlock()
	}
}

// The client sends two messages of 500 bytes and closes, and the relay meddles with the second.
func TestRelayThatMeddlesCausesAnError(t *testing.T) {
	for name, meddle := range map[string]func(frame, earlier []byte) []byte{
		"flips a bit": func(f, _ []byte) []byte {
			f[100] ^= 1
			return f
		},
		"cuts it short":   func(f, _ []byte) []byte { return f[:len(f)-1] },
		"repeats another": func(f, earlier []byte) []byte { return append(f[:headerSize], earlier[headerSize:]...) },
		"forges a Fin": func(f, _ []byte) []byte {
			f[0] = kindFin
			return f[:headerSize]
		},
		"hangs up": func(_, _ []byte) []byte { return nil },
	} {
		t.Run(name, func(t *testing.T) {
			var earlier []byte
			client, server := configs(t)
			server.OnPeerClose = func(*conn.Conn) { t.Error("the server was told of a close") }
			p := (&relay{change: func(frame []byte, fromClient bool) []byte {
				size := len(frame) - headerSize
				switch {
				case !fromClient || size < 500 || size > 530:
				case earlier == nil:
					earlier = frame
				default:
					return meddle(frame, earlier)
				}
				return frame
			}}).connect(t, client, server)
			bed.Must(t, p.Client.Send(bed.Payload(1, 500)))
			p.Server.Expect(t, bed.Payload(1, 500))
			bed.Must(t, errors.Join(p.Client.Send(bed.Payload(2, 500)), p.Client.Close()))
			err := bed.Receive(t, p.Server.Closed)
			if err == nil || errors.Is(err, conn.ErrTLS) == (name == "hangs up") || bed.Receive(t, p.Client.Closed) == nil || len(p.Server.Messages) > 0 {
				t.Errorf("the server ended with %v, after %d more messages", err, len(p.Server.Messages))
			}
		})
	}
}

// The server never delivers the client's message, and the relay says that it has.
func TestForgedAcknowledgementIsNoCleanClose(t *testing.T) {
	client, server := configs(t)
	y, peerClosed := new(relay), make(chan struct{})
	client.OnPeerClose = func(*conn.Conn) { close(peerClosed) }
	y.change = func(frame []byte, fromClient bool) []byte {
		if !fromClient {
			frame[1] |= flagFinAck
		}
		return frame
	}
	p := y.connect(t, client, server)
	p.Server.Pause()
	bed.Must(t, errors.Join(p.Client.Send([]byte("lost")), p.Client.Close()))
	bed.Until(t, "the message has arrived", func() bool { return p.Server.Stats().MessagesReceived == 1 })
	bed.Must(t, p.Server.Close())
	bed.Receive(t, peerClosed)
	p.Server.Abort()
	if bed.Receive(t, p.Client.Closed) == nil {
		t.Error("the client closed cleanly")
	}
}
