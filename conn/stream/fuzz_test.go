//go:build linux

package stream_test

import (
	"bytes"
	"io"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
)

// joinMessages joins messages of up to 255 bytes, each behind its length.
func joinMessages(messages ...[]byte) (joined []byte) {
	for _, m := range messages {
		joined = append(append(joined, byte(len(m))), m...)
	}
	return joined
}

// sendJoined returns the stream's bytes among the messages that it has sent.
func sendJoined(peer *conn.Conn, rest []byte) (data []byte) {
	isControl := false
	for len(rest) > 0 {
		end := min(1+int(rest[0]), len(rest))
		message := rest[1:end]
		rest = rest[end:]
		// The stream may have ended the connection.
		_ = peer.Send(message)
		if !isControl {
			data = append(data, message...)
		}
		isControl = !isControl && len(message) == 0
	}
	return data
}

// FuzzPeer sends a greeting and any messages to a listener that has another client.
func FuzzPeer(f *testing.F) {
	for kind := range byte(8) {
		f.Add([]byte(greeting), joinMessages(append(control(kind, 2), []byte("after"))...))
		f.Add([]byte(greeting), joinMessages(append([][]byte{[]byte("before")}, control(kind, 1024)...)...))
	}
	f.Add([]byte("stream\x01"), []byte{})
	b := newBed(f, stream.Config{ReadBuffer: 1024})
	bystander, bystanderPeer := b.connect(f)

	f.Fuzz(func(t *testing.T, hello, messages []byte) {
		cfg := conn.Config{PrivateData: hello, NoRetry: true, OnMessage: func(*conn.Conn, conn.Message) {}}
		peer, err := conn.Dial(testbed.Context(t), b.clientSide, b.ln.Addr().String(), cfg)
		if err != nil {
			if bytes.Equal(hello, []byte(greeting)) {
				t.Fatal(err)
			}
			return
		}
		c, err := b.ln.Accept()
		testbed.Must(t, err)
		testbed.Must(t, write(c, []byte("ab")))
		sent := sendJoined(peer, messages)
		_ = peer.Close()
		got, _ := io.ReadAll(c)
		_ = c.Close()
		testbed.Receive(t, peer.Done())
		if !bytes.HasPrefix(sent, got) {
			t.Errorf("%x was sent, and %x read", sent, got)
		}
		testbed.Must(t, write(bystander, []byte("x")))
		testbed.Must(t, readOne(bystanderPeer))
	})
}
