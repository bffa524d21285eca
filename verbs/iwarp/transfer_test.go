//go:build linux

package iwarp_test

import (
	"bytes"
	"fmt"
	"slices"
	"testing"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func inThree(m memory) []verbs.Segment {
	n := len(m.bytes)
	return slices.Concat(m.part(0, n/3), m.part(n/3, n/2), m.part(n/2, n))
}

// The sizes straddle those at which copying, gathering, direct placement and
// partial writes take over from each other.
func TestEverySizeArrivesIntactByEveryOperation(t *testing.T) {
	for _, crc := range []bool{false, true} {
		t.Run(fmt.Sprint("CRC=", crc), func(t *testing.T) {
			client, server := pair(t, iwarp.Provider{CRC: crc})
			for _, size := range []int{1, 2, 3, 2048, 2049, 16383, 16384, 64512, 64513, 1 << 20, 9<<20 + 1} {
				source := client.register(noise(size), 0)
				fetched := client.register(make([]byte, size), verbs.LocalWrite)
				target := server.register(make([]byte, size), allRights)
				received := server.register(make([]byte, size), verbs.LocalWrite)
				server.receiveInto(inThree(received))
				client.post(
					remote(verbs.OpWrite, inThree(source), target),
					remote(verbs.OpRead, inThree(fetched), target),
					verbs.SendRequest{Segments: inThree(source)},
				)
				for range 3 {
					client.completion(verbs.StatusOK)
				}
				c := server.completion(verbs.StatusOK)
				if int(c.Bytes) != size {
					t.Fatalf("received %d bytes of %d", c.Bytes, size)
				}
				if !bytes.Equal(fetched.bytes, source.bytes) || !bytes.Equal(received.bytes, source.bytes) {
					t.Fatalf("%d bytes were corrupted", size)
				}
			}
		})
	}
}

func TestBothEndsReadAWindowAtOnce(t *testing.T) {
	client, server := pair(t, iwarp.Provider{})
	const size, reads = 3 << 20, 8
	want, sinks := noise(size), map[*end]memory{}
	lent, keys := map[*end]memory{}, map[*end]uint32{}
	peerOf := map[*end]*end{client: server, server: client}
	for e := range peerOf {
		lent[e], sinks[e] = e.register(want, verbs.BindWindows), e.register(make([]byte, size), verbs.LocalWrite)
		keys[e] = e.lend(lent[e], verbs.RemoteRead)
	}
	for e, peer := range peerOf {
		read := verbs.SendRequest{Op: verbs.OpRead, Segments: sinks[e].all(), Key: keys[peer], RemoteAddr: lent[peer].Addr()}
		e.post(slices.Repeat([]verbs.SendRequest{read}, reads)...)
	}
	for e := range peerOf {
		for range reads {
			e.completion(verbs.StatusOK)
		}
		if !bytes.Equal(sinks[e].bytes, want) {
			t.Error("a Read was corrupted")
		}
	}
}
