package ud

import (
	"bytes"
	"testing"
)

func TestPacketsMatchTheDocumentedFormat(t *testing.T) {
	for want, p := range map[string]Packet{
		"RD\x01\x00\x00\x01\x02\x03hi":                               {Kind: Data, QP: 0x10203, Payload: []byte("hi")},
		"RD\x01\x03\x00\x00\x00\x05\x00\x00\x00\x00\x00\x00\x00\x07": {Kind: Accept, QP: 5, Token: 7},
	} {
		got := p.Append(nil)
		if string(got) != want {
			t.Errorf("encoded %q, want %q", got, want)
		}
	}
}

func FuzzPacket(f *testing.F) {
	for kind := range NoListener + 2 {
		f.Add(Packet{Kind: kind, QP: 1, Token: 2, Payload: []byte("three")}.Append(nil))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		p, ok := Parse(b)
		if ok && (p.Kind > NoListener || !bytes.Equal(p.Append(nil), b)) {
			t.Fatalf("%x was read as %+v", b, p)
		}
	})
}
