package testbed

import (
	"bytes"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// Recorder turns callbacks into channels, deep enough never to block the loop.
type Recorder struct {
	Opened   chan *conn.Conn
	Messages chan []byte
	Closed   chan error
}

// Record fills in the OnOpen, OnMessage and OnClose that cfg lacks.
func Record(cfg *conn.Config) *Recorder {
	r := &Recorder{make(chan *conn.Conn, 1<<11), make(chan []byte, 1<<15), make(chan error, 1<<11)}
	if cfg.OnOpen == nil {
		cfg.OnOpen = func(c *conn.Conn) { r.Opened <- c }
	}
	if cfg.OnMessage == nil {
		cfg.OnMessage = func(_ *conn.Conn, m conn.Message) { r.Messages <- bytes.Clone(m.Bytes()) }
	}
	if cfg.OnClose == nil {
		cfg.OnClose = func(_ *conn.Conn, err error) { r.Closed <- err }
	}
	return r
}

// Expect waits for the next message, which must be want.
func (r *Recorder) Expect(t testing.TB, want []byte) {
	t.Helper()
	got := Receive(t, r.Messages)
	if !bytes.Equal(got, want) {
		t.Fatalf("got a message of %d bytes, %.16x; want %d bytes, %.16x", len(got), got, len(want), want)
	}
}

// End is one end of a connection.
type End struct {
	*conn.Conn
	*Recorder
}

// Pair is a connection between two reactors.
type Pair struct {
	Client, Server End
	Listener       *conn.Listener
}

// Connect makes a pair on new reactors. The server's OnOpen must be nil.
func Connect(t testing.TB, client, server conn.Config) *Pair {
	t.Helper()
	return ConnectOn(t, Reactor(t, reactor.Config{}), Reactor(t, reactor.Config{}), client, server)
}

// ConnectOn is Connect on the given reactors.
func ConnectOn(t testing.TB, clientSide, serverSide *reactor.Reactor, client, server conn.Config) *Pair {
	t.Helper()
	p := &Pair{Client: End{Recorder: Record(&client)}, Server: End{Recorder: Record(&server)}}
	p.Listener = Listen(t, serverSide, server)
	p.Client.Conn = Dial(t, clientSide, p.Listener, client)
	p.Server.Conn = Receive(t, p.Server.Opened)
	return p
}

// Finish closes the pair, which must end cleanly and return everything.
func (p *Pair) Finish(t testing.TB) {
	t.Helper()
	Must(t, p.Client.Close())
	Must(t, Receive(t, p.Client.Closed))
	Must(t, Receive(t, p.Server.Closed))
	Idle(t, p.Client.Reactor(), p.Server.Reactor())
}
