//go:build linux && netns

package netns

import (
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
)

func TestLimitAndCut(t *testing.T) {
	Run(t, func(t *testing.T) {
		const rate, size = 8_000_000, 300_000
		Limit(t, rate)
		ln, err := net.Listen("tcp", "127.0.0.1:0")
		bed.Must(t, err)
		client, err := net.Dial("tcp", ln.Addr().String())
		bed.Must(t, err)
		server, err := ln.Accept()
		bed.Must(t, err)

		start := time.Now()
		go func() { _, _ = client.Write(make([]byte, size)) }()
		_, err = io.ReadFull(server, make([]byte, size))
		bed.Must(t, err)
		took, least := time.Since(start), size*8*time.Second/rate
		if took < least*9/10 {
			t.Errorf("the bytes took %v, and the rate allows no less than %v", took, least)
		}

		Cut(t)
		_, err = client.Write([]byte{1})
		bed.Must(t, errors.Join(err, server.SetReadDeadline(time.Now().Add(100*time.Millisecond))))
		_, err = server.Read(make([]byte, 1))
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("a read on the cut link gave %v", err)
		}
	})
}

func TestHostIsReachedOverTheLink(t *testing.T) {
	Run(t, func(t *testing.T) {
		far := NewHost(t)
		ln, err := net.Listen("tcp", NearAddr+":7471")
		bed.Must(t, err)
		far.Command("bash", "-c", "echo >/dev/tcp/"+NearAddr+"/7471").Start().Succeeds()
		c, err := ln.Accept()
		bed.Must(t, err)
		from := c.RemoteAddr().String()
		if !strings.HasPrefix(from, FarAddr+":") {
			t.Errorf("the host connected from %s", from)
		}
	})
}
