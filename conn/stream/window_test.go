//go:build linux

package stream_test

import (
	"errors"
	"io"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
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
