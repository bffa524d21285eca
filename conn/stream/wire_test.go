//go:build linux

package stream_test

import (
	"encoding/binary"
	"errors"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
)

const greeting = "\x73\x74\x72\x65\x61\x6d\x02\x00\x02\x00\x00"

// control returns the two messages of a control message.
func control(kind byte, value uint64) [][]byte {
	return [][]byte{{}, binary.BigEndian.AppendUint64([]byte{kind}, value)}
}

func TestGoldenBytes(t *testing.T) {
	b := newBed(t, stream.Config{})
	cfg := conn.Config{PrivateData: []byte("stream\x02\x00\x00\x04\x00")}
	peer := testbed.Record(&cfg)
	c, err := stream.Dial(testbed.Context(t), b.clientSide, testbed.Listen(t, b.serverSide, cfg).Addr().String(), stream.Config{})
	testbed.Must(t, err)
	under := testbed.Receive(t, peer.Opened)
	info := under.Info()
	if string(info.PeerData) != greeting || info.MaxMessageSize != 131072 {
		t.Errorf("the hello is %x, for messages of %d bytes", info.PeerData, info.MaxMessageSize)
	}
	want := func(messages ...[]byte) {
		t.Helper()
		for _, m := range messages {
			peer.Expect(t, m)
		}
	}
	testbed.Must(t, under.Send([]byte("abc")))
	want([]byte{}, []byte("\x03\x00\x00\x00\x00\x00\x00\x00\x03"))

	data := testbed.Payload(1, 1030)
	closed := background(func() error { return errors.Join(write(c, nil), write(c, data), c.CloseWrite(), c.Close()) })
	want(data[:1024])
	want(control(4, 6)...)
	testbed.Must(t, errors.Join(under.Send(nil), under.Send(control(2, 6)[1])))
	want(data[1024:])
	want(control(1, 0)...)
	err = errors.Join(testbed.Receive(t, closed), testbed.Receive(t, peer.Closed))
	if err != nil || len(peer.Messages) > 0 {
		t.Errorf("closed with %v, after %d more messages", err, len(peer.Messages))
	}
}

func TestAnAnswerCarriesTheConfirmation(t *testing.T) {
	b := newBed(t, stream.Config{})
	cfg := conn.Config{PrivateData: []byte(greeting)}
	peer := testbed.Record(&cfg)
	under, err := conn.Dial(testbed.Context(t), b.clientSide, b.ln.Addr().String(), cfg)
	testbed.Must(t, err)
	c, err := b.ln.Accept()
	testbed.Must(t, errors.Join(err, under.Send([]byte("a"))))
	testbed.Must(t, errors.Join(readOne(c), write(c, []byte("b"))))
	for _, m := range append(control(3, 1), []byte("b")) {
		peer.Expect(t, m)
	}
	// What no answer follows is confirmed all the same.
	testbed.Must(t, under.Send([]byte("cd")))
	for _, m := range control(3, 3) {
		peer.Expect(t, m)
	}
}

func TestOtherProtocolsAndVersionsAreTurnedAway(t *testing.T) {
	b := newBed(t, stream.Config{})
	for hello, want := range map[string]string{
		"": "package stream", "stream": "package stream", "stream\x00": "package stream", "other\x01": "package stream",
		"stream\x02": "package stream", "stream\x02\xff\x00\x00\x00": "impossible room",
		"stream\x01": "version 1 of the stream protocol and the other version 2", "stream\x09more": "version 9",
	} {
		cfg := conn.Config{PrivateData: []byte(hello)}
		_, err := conn.Dial(testbed.Context(t), b.clientSide, b.ln.Addr().String(), cfg)
		rejected, ok := errors.AsType[*conn.RejectedError](err)
		if !ok || !rejected.Final || !strings.Contains(rejected.Reason, want) {
			t.Errorf("hello %q: got %v, want a final refusal with %q", hello, err, want)
		}
		_, err = stream.Dial(testbed.Context(t), b.clientSide, testbed.Listen(t, b.serverSide, cfg).Addr().String(), stream.Config{})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("welcome %q: got %v, want %q", hello, err, want)
		}
	}
	testbed.Idle(t, b.clientSide, b.serverSide)
}

func TestImpossibleMessagesBreakTheStream(t *testing.T) {
	for name, messages := range map[string][][]byte{
		"data after the end":      append(control(1, 0), []byte("b")),
		"a second end":            append(control(1, 0), control(1, 0)...),
		"data beyond the room":    {make([]byte, 1024)},
		"a short control message": {{}, {1}},
		"a split control message": {{}, make([]byte, 20_000)},
		"a split overrun":         {make([]byte, 20_000)},
		"an unknown kind":         control(99, 0),
		"too much room":           control(2, 1<<40),
		"an early confirmation":   control(3, 1),
		"a release of too much":   control(5, 1024),
		"a stop from the dialler": control(6, 0),
		"an unasked stop":         control(7, 0),
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, stream.Config{ReadBuffer: 1024})
			peer, err := conn.Dial(testbed.Context(t), b.clientSide, b.ln.Addr().String(), conn.Config{PrivateData: []byte(greeting), OnMessage: func(*conn.Conn, conn.Message) {}})
			testbed.Must(t, err)
			c, err := b.ln.Accept()
			testbed.Must(t, errors.Join(err, peer.Send([]byte("a"))))
			for _, m := range messages {
				testbed.Must(t, peer.Send(m))
			}
			testbed.Receive(t, peer.Done())
			testbed.Must(t, readOne(c))
			expect(t, write(c, []byte("x")), "write", conn.ErrProtocol)
		})
	}
}
