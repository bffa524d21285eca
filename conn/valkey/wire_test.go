package valkey

import (
	"bytes"
	"math"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
)

func FuzzOffer(f *testing.F) {
	for _, d := range []conn.Descriptor{{}, {Addr: 4096, Length: 1 << 20, Key: 7}, {Addr: math.MaxUint64, Length: 1}} {
		offer := newOffer(d)
		f.Add(offer[:])
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var cmd command
		copy(cmd[:], b)
		d, err := cmd.offer()
		if err != nil {
			return
		}
		again := newOffer(d)
		if d.Length == 0 || d.Length > math.MaxUint64-d.Addr || !bytes.Equal(again[addrOffset:], cmd[addrOffset:]) {
			t.Errorf("%x is taken as %+v", cmd, d)
		}
	})
}
