//go:build linux && netns

package network

import (
	"bytes"
	"fmt"
	"io"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn/stream"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// What is written takes the link far longer than Close waits without progress.
func TestStreamCloseWaitsWhileASlowLinkMoves(t *testing.T) {
	const seconds = 7
	for _, rate := range []int{megabit / 4, megabit, 4 * megabit} {
		onLink(t, fmt.Sprint(rate), rate, func(t *testing.T) {
			ln, err := stream.Listen(bed.Reactor(t, reactor.Config{}), testenv.HostPort(0), stream.Config{})
			bed.Must(t, err)
			client, err := stream.Dial(bed.Context(t), bed.Reactor(t, reactor.Config{}), ln.Addr().String(), stream.Config{})
			bed.Must(t, err)
			server, err := ln.Accept()
			bed.Must(t, err)
			want := bed.Payload(1, seconds*rate/8)
			_, err = client.Write(want)
			bed.Must(t, err)
			bed.Must(t, client.Close())
			got, err := io.ReadAll(server)
			if err != nil || !bytes.Equal(got, want) {
				t.Errorf("read %d of %d bytes: %v", len(got), len(want), err)
			}
		})
	}
}
