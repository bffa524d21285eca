//go:build linux

package stream_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
)

const greeting = "\x73\x74\x72\x65\x61\x6d\x01"

func TestGoldenBytes(t *testing.T) {
	b := newBed(t, stream.Config{})
	cfg := conn.Config{PrivateData: []byte(greeting)}
	peer := testbed.Record(&cfg)
	c, err := stream.Dial(testbed.Context(t), b.clientSide, testbed.Listen(t, b.serverSide, cfg).Addr().String(), stream.Config{})
	testbed.Must(t, err)
	if info := testbed.Receive(t, peer.Opened).Info(); string(info.PeerData) != greeting || info.MaxMessageSize != 131072 {
		t.Errorf("the hello is %x, for messages of %d bytes", info.PeerData, info.MaxMessageSize)
	}
	testbed.Must(t, errors.Join(write(c, nil), write(c, []byte("abc")), c.CloseWrite(), c.Close()))
	peer.Expect(t, []byte("abc"))
	peer.Expect(t, []byte{})
	if err := testbed.Receive(t, peer.Closed); err != nil || len(peer.Messages) > 0 {
		t.Errorf("closed with %v, after %d more messages", err, len(peer.Messages))
	}
}

func TestNewerDiallerGetsOurVersion(t *testing.T) {
	b := newBed(t, stream.Config{})
	c, err := conn.Dial(testbed.Context(t), b.clientSide, b.ln.Addr().String(), conn.Config{PrivateData: []byte("stream\x09more")})
	testbed.Must(t, err)
	if welcome := c.Info().PeerData; string(welcome) != greeting {
		t.Errorf("the welcome is %x", welcome)
	}
}

func TestOtherProtocolsAreTurnedAway(t *testing.T) {
	b := newBed(t, stream.Config{})
	for _, hello := range []string{"", "stream", "stream\x00", "other\x01"} {
		_, err := conn.Dial(testbed.Context(t), b.clientSide, b.ln.Addr().String(), conn.Config{PrivateData: []byte(hello)})
		if rejected, ok := errors.AsType[*conn.RejectedError](err); !ok || !rejected.Final {
			t.Errorf("hello %q: got %v, want a final refusal", hello, err)
		}
	}
	plain := testbed.Listen(t, b.serverSide, conn.Config{})
	_, err := stream.Dial(testbed.Context(t), b.clientSide, plain.Addr().String(), stream.Config{})
	if err == nil || !strings.Contains(err.Error(), "not a stream") {
		t.Errorf("dialling a plain listener gave %v", err)
	}
	testbed.Idle(t, b.clientSide, b.serverSide)
}

func TestDataAfterTheEndBreaksTheStream(t *testing.T) {
	b := newBed(t, stream.Config{})
	peer, err := conn.Dial(testbed.Context(t), b.clientSide, b.ln.Addr().String(), conn.Config{PrivateData: []byte(greeting)})
	testbed.Must(t, err)
	c, err := b.ln.Accept()
	testbed.Must(t, errors.Join(err, peer.Send([]byte("a")), peer.Send(nil), peer.Send([]byte("b"))))
	testbed.Receive(t, peer.Done())
	testbed.Must(t, readToEnd(c, []byte("a")))
	expect(t, write(c, []byte("x")), "write", conn.ErrProtocol)
}
