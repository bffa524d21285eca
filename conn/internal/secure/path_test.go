//go:build linux

package secure_test

import (
	"bytes"
	"errors"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/secure"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
)

// end is both the path beneath a secure.Path and the owner above it.
type end struct {
	path.Path
	secure *secure.Path
	// sent holds the frames that the path beneath has been given, and got the owner's.
	sent, got []path.Frame
}

func (*end) Reserve(size int) []byte { return make([]byte, 0, size) }
func (*end) Announce(path.Status)    {}
func (*end) Flush(path.Hints) bool   { return true }
func (*end) Release(path.Buffer)     {}
func (*end) Writable()               {}
func (*end) Failed(error)            {}

func (e *end) Commit(kind wire.Kind, body []byte) {
	e.sent = append(e.sent, path.Frame{Kind: kind, Body: body})
}

func (e *end) Frame(f *path.Frame) error {
	e.got = append(e.got, *f)
	return nil
}

func (e *end) carryTo(peer *end) (err error) {
	e.secure.Flush(path.Hints{})
	for _, f := range e.sent {
		err = errors.Join(err, peer.secure.Frame(&f))
	}
	e.sent = nil
	return err
}

// connect returns two ends that have finished their handshake, and need no loop any more.
func connect(t *testing.T) (client, server *end) {
	l, err := loop.New(loop.Config{})
	testbed.Must(t, err)
	client, server = new(end), new(end)
	cfg := secure.Config{Loop: l, Buffers: &bulk.Cache{OnFirstIdle: func() {}}, FrameBody: 1012}
	clientTLS, serverTLS := testbed.MutualTLS(t, "server")
	clientTLS.ServerName = "server"
	cfg.TLS = secure.Prepare(serverTLS)
	server.secure = secure.New(cfg, server)
	cfg.TLS, cfg.Dialled = secure.Prepare(clientTLS), true
	client.secure = secure.New(cfg, client)
	client.secure.Notify(client)
	server.secure.Notify(server)
	testbed.Until(t, "the handshake is over", func() bool {
		over, err := loop.Call(t.Context(), l, func() (bool, error) {
			err := errors.Join(client.carryTo(server), server.carryTo(client), client.secure.Err(), server.secure.Err())
			return client.secure.State() != nil && server.secure.State() != nil, err
		})
		testbed.Must(t, err)
		return over
	})
	l.Post(l.Stop)
	testbed.Receive(t, l.Done())
	client.secure.Open()
	server.secure.Open()
	client.got, server.got = nil, nil
	return client, server
}

func TestFramesKeepTheirKindAndHideTheirBody(t *testing.T) {
	client, server := connect(t)
	for i, kind := range []wire.Kind{wire.Packed, wire.First, wire.More, wire.Fin} {
		body := testbed.Payload(i, []int{20, secure.FrameBody(1012), 100, 0}[i])
		client.secure.Send(kind, body)
		outer := client.sent[0]
		if outer.Kind != wire.More || (len(body) > 0 && bytes.Contains(outer.Body, body)) {
			t.Errorf("a frame of the kind %d shows what it holds", kind)
		}
		testbed.Must(t, client.carryTo(server))
		if server.got[i].Kind != kind || !bytes.Equal(server.got[i].Body, body) {
			t.Errorf("a frame of the kind %d arrived as %+v", kind, server.got[i])
		}
	}
}

func TestOnlyARecordAcknowledgesAClose(t *testing.T) {
	client, server := connect(t)
	acknowledged := path.Status{Flags: wire.FinAck}
	testbed.Must(t, server.secure.Frame(&path.Frame{Kind: wire.Update, Status: acknowledged}))
	client.secure.Announce(acknowledged)
	testbed.Must(t, client.carryTo(server))
	if len(server.got) != 2 || server.got[0].Status == acknowledged || server.got[1].Status != acknowledged {
		t.Errorf("after a forged flag and a true one, the owner has %+v", server.got)
	}
}

func TestTamperingIsNoticed(t *testing.T) {
	for name, tamper := range map[string]func(frames []path.Frame){
		"a changed byte":  func(f []path.Frame) { f[0].Body[10] ^= 1 },
		"a changed order": func(f []path.Frame) { f[0], f[1] = f[1], f[0] },
		"a cut record":    func(f []path.Frame) { f[0].Body = f[0].Body[:12] },
		"a bare Fin":      func(f []path.Frame) { f[0] = path.Frame{Kind: wire.Fin} },
	} {
		client, server := connect(t)
		client.secure.Send(wire.Packed, []byte("first"))
		client.secure.Send(wire.Packed, []byte("second"))
		tamper(client.sent)
		err := client.carryTo(server)
		if !errors.Is(err, cause.ErrTLS) || len(server.got) > 0 {
			t.Errorf("%s gave %v, and the owner got %d frames", name, err, len(server.got))
		}
	}
}
