package mpa

import (
	"bytes"
	"encoding/hex"
	"reflect"
	"testing"
)

func TestHandshakesMatchTheWire(t *testing.T) {
	for wire, want := range map[string]Handshake{
		// This is what siw sends for rping.
		"1002000400010001":   {Revision: 2, Enhanced: true, IRD: 1, ORD: 1, PrivateData: []byte{}},
		"50020005c0034005ff": {Revision: 2, Enhanced: true, CRC: true, PeerToPeer: true, SendRTR: true, ReadRTR: true, IRD: 3, ORD: 5, PrivateData: []byte{0xff}},
		"1002000480008000":   {Revision: 2, Enhanced: true, PeerToPeer: true, WriteRTR: true, PrivateData: []byte{}},
		"a00100026e6f":       {Revision: 1, Markers: true, Reject: true, PrivateData: []byte("no")},
	} {
		b, _ := hex.DecodeString("4d504120494420526570204672616d65" + wire)
		got := want.Append(nil, Reply)
		if !bytes.Equal(got, b) {
			t.Errorf("encoded %x, want %x", got, b)
		}
		parsed, n, err := Parse(b, Reply)
		if n != len(b) || !reflect.DeepEqual(parsed, want) {
			t.Errorf("%s: got %+v, %d, %v", wire, parsed, n, err)
		}
		for cut := range b {
			_, n, err := Parse(b[:cut], Reply)
			if n != 0 || err != nil {
				t.Errorf("%s cut at %d: got %d, %v", wire, cut, n, err)
			}
		}
	}
}

func TestAnswerLeavesUnnegotiatedDepthsAlone(t *testing.T) {
	request := Handshake{Revision: 2, Enhanced: true, IRD: AnyDepth, ORD: AnyDepth}
	reply, ord := request.Answer(2, 3, false)
	if reply.IRD != AnyDepth || reply.ORD != AnyDepth || ord != 3 {
		t.Errorf("got %+v and ORD %d", reply, ord)
	}
}

// The vector is figure 5 of RFC 5044.
func TestCRCMatchesTheRFC(t *testing.T) {
	b, _ := hex.DecodeString("00000000002a414300000000000000000000000100000000")
	b = Finish(append(b, make([]byte, 24)...), 0, true)
	got := hex.EncodeToString(b[48:])
	if got != "52239983" || !Intact(b) {
		t.Errorf("the CRC is %s", got)
	}
	b[9] ^= 1
	if Intact(b) {
		t.Error("a flipped bit passed")
	}
}

func FuzzHandshake(f *testing.F) {
	f.Add((&Handshake{Revision: 1, PrivateData: []byte("hello")}).Append(nil, Request))
	f.Add((&Handshake{Revision: 2, Enhanced: true, PeerToPeer: true, ReadRTR: true, IRD: 9}).Append(nil, Request))
	f.Fuzz(func(t *testing.T, b []byte) {
		h, n, _ := Parse(b, Request)
		if n == 0 {
			return
		}
		again, m, _ := Parse(h.Append(nil, Request), Request)
		if m != n || n > MaxHandshake || !reflect.DeepEqual(again, h) {
			t.Fatalf("%+v came back as %+v", h, again)
		}
		reply, ord := h.Answer(4, 4, false)
		if h.Enhanced && ord > h.IRD || reply.PeerToPeer != (reply.SendRTR || reply.WriteRTR || reply.ReadRTR) {
			t.Fatalf("%+v was answered with %+v", h, reply)
		}
	})
}
