//go:build linux

package stream_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
)

// converse makes enough round trips for both ends to do their own reading and writing.
func converse(t *testing.T, client, server net.Conn) {
	t.Helper()
	trips := testbed.Scale(300, 40)
	served := background(func() (err error) {
		for p, n := make([]byte, 64), 0; n < trips && err == nil; n++ {
			_, err = io.ReadFull(server, p)
			if err == nil {
				err = write(server, p)
			}
		}
		return err
	})
	for i := range trips {
		want, got := testbed.Payload(i, 64), make([]byte, 64)
		testbed.Must(t, write(client, want))
		_, err := io.ReadFull(client, got)
		testbed.Must(t, err)
		if !bytes.Equal(got, want) {
			t.Fatalf("answer %d is wrong", i)
		}
	}
	testbed.Must(t, testbed.Receive(t, served))
}

func TestReadIsReleasedAfterManyRoundTrips(t *testing.T) {
	for name, c := range map[string]struct {
		release func(b *bed, client, server *stream.Conn) error
		want    error
	}{
		"deadline":   {func(_ *bed, c, _ *stream.Conn) error { return c.SetReadDeadline(time.Now().Add(time.Millisecond)) }, os.ErrDeadlineExceeded},
		"close":      {func(_ *bed, c, _ *stream.Conn) error { return c.Close() }, net.ErrClosed},
		"peer close": {func(_ *bed, _, s *stream.Conn) error { return s.Close() }, io.EOF},
		"shutdown":   {func(b *bed, _, _ *stream.Conn) error { return b.clientSide.Shutdown(testbed.Context(t)) }, net.ErrClosed},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, stream.Config{})
			client, server := b.connect(t)
			converse(t, client, server)
			released := background(func() error { return c.release(b, client, server) })
			err := readOne(client)
			if !errors.Is(err, c.want) {
				t.Errorf("got %v, want %v", err, c.want)
			}
			testbed.Must(t, testbed.Receive(t, released))
		})
	}
}

func TestLongWritesGoOnWhileNobodyReadsAfterManyRoundTrips(t *testing.T) {
	for name, cfg := range map[string]stream.Config{"default": {}, "tight": tight()} {
		t.Run(name, func(t *testing.T) {
			client, server := newBed(t, cfg).connect(t)
			converse(t, client, server)
			want := testbed.Payload(1, testbed.Scale(4<<20, 256<<10))
			written := background(func() error { return errors.Join(write(server, want), server.Shutdown(testbed.Context(t))) })
			testbed.Must(t, readToEnd(client, want))
			testbed.Must(t, testbed.Receive(t, written))
		})
	}
}
