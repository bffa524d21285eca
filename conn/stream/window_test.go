//go:build linux

package stream_test

import (
	"errors"
	"io"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

const firstRoom = 128 << 10

func TestBothEndsMayWriteMegabytesBeforeEitherReads(t *testing.T) {
	client, server := newBed(t, stream.Config{}).connect(t)
	want := testbed.Payload(1, testbed.Scale(8<<20, 4<<20))
	for _, c := range []*stream.Conn{client, server} {
		testbed.Must(t, errors.Join(write(c, want), c.CloseWrite()))
	}
	testbed.Must(t, errors.Join(readToEnd(client, want), readToEnd(server, want)))
}

// A peer that is blocked while nothing has arrived looks like one at the end of a long link.
func TestRoomGrowsToWhatALongLinkHolds(t *testing.T) {
	for readBuffer, grants := range map[int][]uint64{0: {384 << 10, 1536 << 10, 6 << 20, 24 << 20, 32 << 20}, 1 << 20: {384 << 10, 512 << 10}} {
		b := newBed(t, stream.Config{ReadBuffer: readBuffer})
		cfg := conn.Config{PrivateData: []byte(greeting)}
		record := testbed.Record(&cfg)
		peer, err := conn.Dial(testbed.Context(t), b.clientSide, b.ln.Addr().String(), cfg)
		testbed.Must(t, err)
		send := func(messages [][]byte) { testbed.Must(t, errors.Join(peer.Send(messages[0]), peer.Send(messages[1]))) }
		expect := func(messages [][]byte) {
			record.Expect(t, messages[0])
			record.Expect(t, messages[1])
		}
		for _, grant := range grants {
			send(control(4, 1))
			expect(control(2, grant))
		}
		// At the limit, the next answer is to the byte and the end that follow.
		send(control(4, 1))
		testbed.Must(t, peer.Send([]byte("a")))
		send(control(1, 0))
		expect(control(3, 1))
		peer.Abort()
	}
}

func TestReaderThatFallsBehindHoldsNoMoreThanTheDefault(t *testing.T) {
	client, _ := newBed(t, stream.Config{}).connect(t)
	held := len(fill(t, client))
	if held > 8<<20 {
		t.Errorf("the reader holds %d bytes", held)
	}
}

func TestStreamsOfAReactorShareALimit(t *testing.T) {
	const limit, streams = 1 << 20, 5
	b := newBed(t, stream.Config{ReactorBuffer: limit})
	held := 0
	for range streams {
		client, _ := b.connect(t)
		n := len(fill(t, client))
		if n < firstRoom {
			t.Errorf("a stream had room for only %d bytes", n)
		}
		held += n
	}
	if held > limit+streams*firstRoom {
		t.Errorf("the reactor holds %d bytes", held)
	}
}

func TestRoomIsGivenBack(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	const limit = 1 << 20
	// A stream gets half of what is free, so this fits only if all of that is.
	most := make([]byte, firstRoom+limit/2)
	for name, giveBack := range map[string]func(client, server *stream.Conn) error{
		"by a reader that closes": func(_, server *stream.Conn) error { return server.Close() },
		"after the end": func(client, server *stream.Conn) error {
			return errors.Join(client.CloseWrite(), readToEnd(server, most))
		},
		"by a writer that rests": func(_, server *stream.Conn) error {
			_, err := io.CopyN(io.Discard, server, int64(len(most)))
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newParallelBed(t, stream.Config{ReactorBuffer: limit})
			client, server := b.connect(t)
			testbed.Must(t, errors.Join(write(client, most), giveBack(client, server)))
			next, _ := b.connect(t)
			testbed.Must(t, testbed.Receive(t, background(func() error { return write(next, most) })))
		})
	}
}
