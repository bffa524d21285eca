package rdmap

import (
	"bytes"
	"encoding/hex"
	"testing"
)

func unhex(s string) []byte {
	b, _ := hex.DecodeString(s)
	return b
}

// captured is from a round of rping between two siw devices.
var captured = map[string]Header{
	"0022414300000000000000000000000200000000": {Op: OpSend, MSN: 2, Payload: 16, Last: true},
	"002e414100000000000000010000000100000000": {Op: OpReadRequest, MSN: 1, Payload: 28, Last: true},
	"002ec14226181c00000055635c70f0a0":         {Op: OpReadResponse, STag: 0x26181c00, Offset: 0x55635c70f0a0, Payload: 32, Last: true},
	"002ec140437a4100000055621fc4a0a0":         {Op: OpWrite, STag: 0x437a4100, Offset: 0x55621fc4a0a0, Payload: 32, Last: true},
}

func TestHeadersMatchSiw(t *testing.T) {
	for wire, want := range captured {
		var got Header
		b := unhex(wire)
		if HeaderSize(b) != len(b) || got.Parse(b) != None || got != want || !bytes.Equal(want.Append(nil), b) {
			t.Errorf("%s: decoded %+v, encoded %x", wire, got, want.Append(nil))
		}
	}
	b := unhex("26181c00000055635c70f0a0000000203bb55000000055621fc49970")
	want := ReadRequest{SinkSTag: 0x26181c00, SinkOffset: 0x55635c70f0a0, Size: 32, SourceSTag: 0x3bb55000, SourceOffset: 0x55621fc49970}
	got := ParseReadRequest(b)
	if got != want || !bytes.Equal(want.Append(nil), b) {
		t.Errorf("decoded %+v, encoded %x", got, want.Append(nil))
	}
}

func TestTerminateIsSentAsTheRFCSaysAndReadInSiwsFormToo(t *testing.T) {
	const segment = "0022414300000000000000000000000200000000"
	got := Terminate{Fault: NoBuffer, Segment: unhex(segment)}.Append(nil)
	want := "002a414700000000000000020000000100000000" + "1202c000" + segment
	if hex.EncodeToString(got) != want {
		t.Errorf("encoded %x, want %s", got, want)
	}
	for _, payload := range []string{"1202c000" + segment, "21020300" + segment, "12020000", "21020000"} {
		m := ParseTerminate(unhex(payload))
		h, named := m.Culprit()
		if m.Fault != NoBuffer || named != (len(payload) > 8) || named && h.MSN != 2 {
			t.Errorf("%s: got %q about %+v", payload, m.Fault, h)
		}
	}
}

func FuzzSegment(f *testing.F) {
	for wire := range captured {
		f.Add(unhex(wire))
		f.Add(unhex("0100e000" + wire))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		if len(b) < PrefixSize {
			return
		}
		culprit, named := ParseTerminate(b).Culprit()
		if named && culprit.Op > OpTerminate {
			t.Fatalf("blamed %+v", culprit)
		}
		var h, again Header
		size := HeaderSize(b)
		if size > len(b) || h.Parse(b[:size]) != None {
			return
		}
		if again.Parse(h.Append(nil)) != None || again != h || h.Payload < 0 {
			t.Fatalf("%+v came back as %+v", h, again)
		}
	})
}
