//go:build linux

package main

import (
	"bytes"
	"errors"
	"io"
	"net"
	"testing"
	"time"
)

// The machine slows to a quarter before our third round. Medians would set a quick round of
// ours against a slow one of the peer's, or the other way round.
func TestAChangeOfSpeedDoesNotMoveTheRatio(t *testing.T) {
	ours, peer := []float64{200, 200, 50, 50, 50}, []float64{400, 400, 400, 100, 100}
	ratio, _ := summarize(adjacentRatios(ours, peer))
	if ratio != 0.5 {
		t.Errorf("the ratio is %v", ratio)
	}
}

func TestASeedDrawsNearTheRowAndRepeats(t *testing.T) {
	own := job{Size: 4096, Width: 1, Conns: 256}
	sizes := map[int]bool{}
	for seed := range uint64(100) {
		got := own.varied(seed)
		sizes[got.Size] = true
		if got != own.varied(seed) || got.Width != 1 || got.Size < 3276 || got.Size > 5120 || got.Conns < 204 || got.Conns > 320 {
			t.Errorf("seed %d draws %+v", seed, got)
		}
	}
	if len(sizes) < 50 || own.varied(0) != own {
		t.Errorf("100 seeds draw %d sizes, and none draws %+v", len(sizes), own.varied(0))
	}
}

// across returns the two ends of a connection through a relay.
func across(t *testing.T, l link) (client, server net.Conn) {
	ln, err := (&net.ListenConfig{Control: l.narrowSocket}).Listen(t.Context(), "tcp", "127.0.0.1:0")
	must(t, err)
	defer ln.Close()
	addr, err := l.relay(t.Context(), ln.Addr().String())
	must(t, err)
	client, err = (&net.Dialer{Control: l.narrowSocket}).Dial("tcp", addr)
	must(t, err)
	server, err = ln.Accept()
	must(t, err)
	t.Cleanup(func() { must(t, errors.Join(client.Close(), server.Close())) })
	return client, server
}

func TestALinkIsNoQuickerThanItsDelayAndItsRate(t *testing.T) {
	client, server := across(t, link{RoundTrip: 100 * time.Millisecond, BitsPerSecond: 80e6})
	// These take 100 ms to leave, and 50 ms to arrive.
	sent, start := noise(1e6), time.Now()
	go func() {
		_, _ = client.Write(sent)
		_ = client.(*net.TCPConn).CloseWrite()
	}()
	got, err := io.ReadAll(server)
	must(t, err)
	took := time.Since(start)
	if !bytes.Equal(got, sent) || took < 150*time.Millisecond {
		t.Errorf("%d bytes came in %v", len(got), took)
	}
}

func TestALinkHoldsNoMoreThanIsOnItsWay(t *testing.T) {
	l := link{RoundTrip: 200 * time.Millisecond, BitsPerSecond: 200e6}
	client, _ := across(t, l)
	must(t, client.SetWriteDeadline(time.Now().Add(2*l.RoundTrip)))
	taken, _ := client.Write(make([]byte, 2*l.holds()))
	// The bytes cross four socket buffers. The kernel doubles the size of each, and may
	// overfill it by one batch of segments.
	const batch = 64 * kib
	sockets := 4 * (2*l.carries(queueTime/2) + batch)
	if taken > l.holds()+sockets {
		t.Errorf("with nobody reading, a link of %d bytes took %d", l.holds(), taken)
	}
}
