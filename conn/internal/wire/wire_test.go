package wire

import (
	"bytes"
	"encoding/hex"
	"errors"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/trace"
)

var (
	span = trace.NewSpanContext(trace.SpanContextConfig{
		TraceID: trace.TraceID{0: 0xAA, 15: 0xAB}, SpanID: trace.SpanID{0: 0xCC, 7: 0xCD}, TraceFlags: trace.FlagsSampled, Remote: true,
	})
	hello   = Terms{Version: 1, Reads: true, FrameSize: 4096, MaxMessage: 64 << 20, Credits: 8, Heartbeat: 15 * time.Second, Trace: span, Data: []byte("hi")}
	welcome = Terms{Version: 1, FrameSize: 65536, MaxMessage: 5000, Credits: 1, Data: []byte("ok")}
	racing  = Terms{
		Version: 2, Racing: true, FrameSize: 4096, MaxMessage: 64 << 20, Credits: 8, Heartbeat: 15 * time.Second,
		Trace: trace.SpanContext{}.WithSpanID(span.SpanID()),
	}
	resume = Terms{
		Version: 2, Racing: true, FrameSize: 4096, MaxMessage: 64 << 20, Credits: 8, Heartbeat: 15 * time.Second,
		Ticket: &Ticket{ConnectionID{0x11}, Token{0x22}, 3},
	}
	trailer = Trailer{Received: 16, Timeout: 700 * time.Millisecond, Clock: 256, Echo: 512, HasEcho: true, Last: true}
	refusal = Refusal{Cause: ByApplication, Final: true, Reason: "no"}
)

func frame(h Header, body []byte) []byte {
	b := make([]byte, HeaderSize)
	h.Put(b)
	return append(b, body...)
}

// golden is the protocol as released. Changing any of it breaks released peers.
var golden = []struct {
	name    string
	encoded []byte
	hex     string
}{
	{"hello", hello.Hello(), "5278 01 01 03 02 0fff 04000000 0008 0096 aa0000000000000000000000000000ab cc000000000000cd 6869"},
	{"welcome", welcome.Welcome(), "5278 01 02 00 02 ffff 00001388 0001 0000 6f6b"},
	{"racing", racing.Hello(), "5278 02 01 04 00 0fff 04000000 0008 0096 00000000000000000000000000000000 cc000000000000cd"},
	{"resume", resume.Hello(), "5278 02 04 04 00 0fff 04000000 0008 0096 1100000000000000 22000000000000000000000000000000 00000003"},
	{"trailer", trailer.Append(nil), "02 09 0046 00000010 00000100 00000200"},
	{"refusal", refusal.Encode(), "5278 01 03 01 02 00 6e6f"},
	{"Packed", frame(Header{Kind: Packed, Flags: Starved, Limit: 8, Spent: 1}, AppendRecord(AppendRecord(nil, []byte("abc")), nil)),
		"01 01 00 00 00000008 00000001 0003 616263 0000"},
	{"First", frame(Header{Kind: First, Limit: 8, Spent: 2}, append(AppendSize(nil, 5), "ab"...)), "02 00 00 00 00000008 00000002 00000005 6162"},
	{"More", frame(Header{Kind: More, Limit: 8, Spent: 3}, []byte("cde")), "03 00 00 00 00000008 00000003 636465"},
	{"Lend", frame(Header{Kind: Lend, Limit: 8, Spent: 4}, AppendLend(nil, []byte("p"), []Piece{{Addr: 0x1000, Key: 0xAB01, Length: 0x8000}})),
		"04 00 00 00 00000008 00000004 00008001 01 0000000000001000 0000ab01 00008000 70"},
	{"Fin", frame(Header{Kind: Fin, Limit: 8, Spent: 5}, nil), "05 00 00 00 00000008 00000005"},
	{"Update", frame(Header{Kind: Update, Flags: Blocked, LendsDone: 1, Limit: 13}, nil), "06 02 00 01 0000000d 00000000"},
	{"Reply", frame(Header{Kind: Reply, Flags: FinAck, UpdatesSeen: 1, Limit: 8, Spent: 5}, nil), "07 04 01 00 00000008 00000005"},
}

func TestGoldenBytesAreWhatTheManualShows(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/protocol.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, g := range golden {
		got := hex.EncodeToString(g.encoded)
		if got != strings.ReplaceAll(g.hex, " ", "") {
			t.Errorf("%s:\n got %s\nwant %s", g.name, got, g.hex)
		}
		if !bytes.Contains(manual, []byte(g.hex)) {
			t.Errorf("docs/protocol.md lacks the bytes of %s", g.name)
		}
	}
}

func TestHandshakeSurvivesPaddingAndFitsInfiniBand(t *testing.T) {
	pad := func(b []byte, to int) []byte { return append(b, make([]byte, to-len(b))...) }
	fullHello, fullWelcome := hello, welcome
	fullHello.Data, fullWelcome.Data = bytes.Repeat([]byte{1}, MaxHelloData), bytes.Repeat([]byte{2}, MaxWelcomeData)
	for _, want := range []Terms{hello, fullHello} {
		got, err := ParseHello(pad(want.Hello(), 56))
		if err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, %v", got, err)
		}
	}
	for _, want := range []Terms{welcome, fullWelcome} {
		got, err := ParseWelcome(pad(want.Welcome(), 196))
		if err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, %v", got, err)
		}
	}
	for _, want := range []Refusal{refusal, {Cause: Full, Reason: strings.Repeat("x", MaxReason)}} {
		got, err := ParseRefusal(pad(want.Encode(), 148))
		if err != nil || got != want {
			t.Errorf("got %+v, %v", got, err)
		}
	}
}

func TestHelloOfANewerVersionIsUnderstood(t *testing.T) {
	newer := hello
	newer.Version = Version + 1
	_, err := ParseHello(newer.Hello())
	if err != nil {
		t.Errorf("a newer dialler is refused: %v", err)
	}
}

func TestOtherProtocolsAreForeign(t *testing.T) {
	for _, data := range [][]byte{nil, make([]byte, 56), welcome.Welcome(), hello.Hello()[:39]} {
		_, err := ParseHello(data)
		if !errors.Is(err, ErrForeign) {
			t.Errorf("%x: got %v", data, err)
		}
	}
}

func FuzzDecoders(f *testing.F) {
	for _, g := range golden {
		f.Add(g.encoded)
	}
	// A trailer whose timeout is over the limit.
	f.Add(append([]byte{trailerTag, 0, 0xff, 0xff}, make([]byte, TrailerSize-4)...))
	f.Fuzz(func(t *testing.T, b []byte) {
		terms, err := ParseHello(b)
		if err == nil {
			again, _ := ParseHello(terms.Hello())
			if !reflect.DeepEqual(again, terms) {
				t.Errorf("%+v became %+v", terms, again)
			}
		}
		terms, err = ParseWelcome(b)
		if err == nil && (terms.FrameSize < MinFrameSize || terms.Credits == 0) {
			t.Errorf("accepted %+v", terms)
		}
		r, err := ParseRefusal(b)
		if err == nil && len(r.Reason) > MaxReason {
			t.Errorf("accepted %+v", r)
		}
		got, err := ParseTrailer(b)
		if err == nil {
			again, _ := ParseTrailer(got.Append(nil))
			if again != got {
				t.Errorf("%+v became %+v", got, again)
			}
		}
		var h Header
		if h.Parse(b) != nil {
			return
		}
		body := b[HeaderSize:]
		if !bytes.Equal(frame(h, body), b) {
			t.Errorf("the header changed: %+v", h)
		}
		var rebuilt []byte
		messages, _, err := CountRecords(body)
		for range messages {
			message, _ := RecordAt(body, len(rebuilt))
			rebuilt = AppendRecord(rebuilt, message)
		}
		if err == nil && !bytes.Equal(body, rebuilt) {
			t.Errorf("the records of %x are %x", body, rebuilt)
		}
		large, err := ParseLarge(Lend, body, 1<<20)
		if err == nil {
			pieces := make([]Piece, large.Pieces())
			for i := range pieces {
				pieces[i] = large.Piece(i)
			}
			if large.Size > 1<<20 || len(body) != LendSize(len(large.Prefix), len(pieces)) || !bytes.Equal(AppendLend(nil, large.Prefix, pieces), body) {
				t.Errorf("accepted %+v", large)
			}
		}
	})
}
