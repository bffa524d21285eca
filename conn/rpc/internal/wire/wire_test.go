package wire

import (
	"bytes"
	"encoding/hex"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
)

// frame is the meaning of a frame of any kind.
type frame struct {
	kind         Kind
	id, written  uint64
	call         Call
	method, body string
	failure      Failure
	expired      bool
	credit       uint32
	metadata     Metadata
}

func (f frame) encode() []byte {
	switch f.kind {
	case KindCall:
		return f.call.Append(nil, f.method, []byte(f.body))
	case KindCancel:
		return AppendCancel(nil, f.id, f.expired)
	case KindReply:
		return AppendReply(nil, f.id, f.written, []byte(f.body))
	case KindFailure:
		return f.failure.Append(nil, f.id)
	case KindReady:
		return AppendReady(nil, int(f.id))
	case KindGoAway:
		return AppendGoAway(nil)
	case KindFatal:
		return AppendFatal(nil, f.body)
	case KindData:
		return AppendData(nil, f.id, []byte(f.body))
	case KindEnd:
		return AppendEnd(nil, f.id)
	case KindCredit:
		return AppendCredit(nil, f.id, f.credit)
	case KindHeader, KindTrailer:
		return AppendMetadata(nil, f.kind, f.id, f.metadata)
	}
	return Header{Kind: f.kind}.append(nil)
}

func decode(b []byte) (f frame, err error) {
	h, rest, err := Parse(b)
	if err != nil {
		return f, err
	}
	var method, body []byte
	switch f.kind = h.Kind; h.Kind {
	case KindCall:
		method, body, err = f.call.Parse(h, rest)
	case KindCancel:
		f.id, f.expired = h.ID, h.Expired()
	case KindReply:
		f.id = h.ID
		f.written, body, err = ParseReply(h, rest)
	case KindFailure:
		f.id = h.ID
		f.failure, err = ParseFailure(h, rest)
	case KindReady, KindEnd:
		f.id = h.ID
	case KindData:
		f.id, body = h.ID, rest
	case KindCredit:
		f.id = h.ID
		f.credit, err = ParseCredit(rest)
	case KindHeader, KindTrailer:
		f.id = h.ID
		f.metadata, _, err = ParseMetadata(rest)
	case KindFatal:
		body = []byte(Text(rest))
	case KindGoAway:
	}
	f.method, f.body = string(method), string(body)
	return f, err
}

func span(state string) trace.SpanContext {
	parsed, _ := trace.ParseTraceState(state)
	return trace.NewSpanContext(trace.SpanContextConfig{
		TraceID: trace.TraceID{0: 0xaa, 15: 0xab}, SpanID: trace.SpanID{0: 0xcc, 7: 0xcd},
		TraceFlags: trace.FlagsSampled, TraceState: parsed, Remote: true,
	})
}

var fullCall = Call{ID: 2, Timeout: time.Second, Buffer: conn.Descriptor{Addr: 0x1000, Length: 512, Key: 0xab01}, Trace: span("a=b")}

var golden = []struct {
	hex string
	frame
}{
	{"01 00 0000000000000001 03 676574 6b", frame{kind: KindCall, call: Call{ID: 1}, method: "get", body: "k"}},
	{
		"01 07 0000000000000002 000000003b9aca00 0000000000001000 0000000000000200 0000ab01 " +
			"aa0000000000000000000000000000ab cc000000000000cd 01 0003 613d62 03 676574",
		frame{kind: KindCall, call: fullCall, method: "get"},
	},
	{"02 00 0000000000000001", frame{kind: KindCancel, id: 1}},
	{"02 01 0000000000000002", frame{kind: KindCancel, id: 2, expired: true}},
	{"03 00 0000000000000001 6f6b", frame{kind: KindReply, id: 1, body: "ok"}},
	{"03 01 0000000000000002 0000000000000200 6f6b", frame{kind: KindReply, id: 2, written: 512, body: "ok"}},
	{"04 01 0000000000000001 00000194 6e6f", frame{kind: KindFailure, id: 1, failure: Failure{Failed, 404, "no"}}},
	{"04 80 0000000000000002 00000000", frame{kind: KindFailure, id: 2, failure: Failure{Status: UnknownMethod}}},
	{"05 00 0000000000400000", frame{kind: KindReady, id: 4 << 20}},
	{"06 00 0000000000000000", frame{kind: KindGoAway}},
	{"07 00 0000000000000000 6e6f", frame{kind: KindFatal, body: "no"}},
	{
		"01 18 0000000000000003 000c 0001 6b 0001 76 0001 6b 0001 77 03 676574",
		frame{kind: KindCall, call: Call{ID: 3, Metadata: Metadata{"k": {"v", "w"}}, Stream: true}, method: "get"},
	},
	{"08 00 0000000000000003 6869", frame{kind: KindData, id: 3, body: "hi"}},
	{"09 00 0000000000000003", frame{kind: KindEnd, id: 3}},
	{"0a 00 0000000000000003 00010000", frame{kind: KindCredit, id: 3, credit: 64 << 10}},
	{"0b 00 0000000000000003 0006 0001 6b 0001 76", frame{kind: KindHeader, id: 3, metadata: Metadata{"k": {"v"}}}},
	{"0c 00 0000000000000003 0000", frame{kind: KindTrailer, id: 3, metadata: Metadata{}}},
}

func unhex(t testing.TB, text string) []byte {
	t.Helper()
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func TestGoldenBytes(t *testing.T) {
	manual, err := os.ReadFile("../../../../docs/rpc.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, g := range golden {
		want := unhex(t, g.hex)
		if got := g.encode(); !bytes.Equal(got, want) {
			t.Errorf("encoded %x, not %s", got, g.hex)
		}
		if got, err := decode(want); err != nil || !reflect.DeepEqual(got, g.frame) {
			t.Errorf("%s decoded as %+v, %v", g.hex, got, err)
		}
		if !bytes.Contains(manual, []byte(g.hex)) {
			t.Errorf("the manual lacks %s", g.hex)
		}
	}
}

func TestStatusesKeepTheirNumbers(t *testing.T) {
	all := []Status{Failed, Panicked, ReplyTooLarge, Cancelled, Expired, Exhausted, UnknownMethod, RequestTooLarge, Overloaded, ExpiredInQueue}
	if !slices.Equal(all, []Status{1, 2, 3, 4, 5, 6, 128, 129, 130, 131}) || Status(127).Refused() || !Status(255).Refused() {
		t.Errorf("the statuses are %v", all)
	}
}

func TestEveryCutOfACallIsRefused(t *testing.T) {
	call := fullCall
	call.Metadata = Metadata{"key": {"a", ""}}
	whole := call.Append(nil, "get", nil)
	for size := range whole {
		if f, err := decode(whole[:size:size]); err == nil {
			t.Errorf("%d of %d bytes decoded as %+v", size, len(whole), f)
		}
	}
}

func TestFieldsAreReplacedInPlace(t *testing.T) {
	for _, timeout := range []time.Duration{0, time.Hour} {
		want := fullCall
		want.Timeout = timeout / 2
		draft := Call{ID: want.ID, Timeout: timeout, Buffer: conn.Descriptor{Length: 1}, Trace: want.Trace}
		got := draft.Append(nil, "get", []byte("k"))
		if SetBuffer(got, want.Buffer); timeout > 0 {
			SetTimeout(got, want.Timeout)
		}
		if !bytes.Equal(got, want.Append(nil, "get", []byte("k"))) {
			t.Errorf("with a timeout of %v, got %x", timeout, got)
		}
	}
}

func TestLongTraceStateIsDropped(t *testing.T) {
	long := strings.Repeat("v", 200)
	call := Call{Trace: span("a=" + long + ",b=" + long + ",c=" + long)}
	got, err := decode(call.Append(nil, "get", nil))
	if call.Trace.TraceState().Len() != 3 || err != nil || !got.call.Trace.Equal(span("")) {
		t.Errorf("got %+v, %v", got.call.Trace, err)
	}
}

func TestGreetings(t *testing.T) {
	for welcome, want := range map[string]bool{"rpc\x01": false, Welcome: true, "rpc\x01\x09more": true, "rpc\x03": false, "rpc": false, "": false} {
		err := CheckWelcome([]byte(welcome))
		if (err == nil) != want {
			t.Errorf("%q gave %v", welcome, err)
		}
	}
}

func TestMetadataLimits(t *testing.T) {
	for _, c := range []struct {
		m    Metadata
		fits bool
	}{
		{Metadata{"k": {strings.Repeat("v", MaxMetadata-5)}}, true},
		{Metadata{"k": {strings.Repeat("v", MaxMetadata-4)}}, false},
		{Metadata{"": make([]string, MaxValues)}, true},
		{Metadata{"": make([]string, MaxValues+1)}, false},
	} {
		_, sizeErr := c.m.Size()
		got, _, err := ParseMetadata(c.m.append(nil))
		if (sizeErr == nil) != c.fits || (err == nil && reflect.DeepEqual(got, c.m)) != c.fits {
			t.Errorf("want fits = %v, and got %v and %v", c.fits, sizeErr, err)
		}
	}
}

func FuzzDecode(f *testing.F) {
	for _, g := range golden {
		f.Add(unhex(f, g.hex))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		first, err := decode(slices.Clip(b))
		if err != nil {
			return
		}
		if len(first.failure.Text) > MaxText || first.call.Timeout < 0 || (first.kind == KindCall && first.method == "") {
			t.Fatalf("accepted %+v", first)
		}
		if !first.call.Trace.IsValid() {
			first.call.Trace = trace.SpanContext{}
		}
		if len(first.call.Metadata) == 0 {
			first.call.Metadata = nil
		}
		for _, m := range []Metadata{first.metadata, first.call.Metadata} {
			if _, err := m.Size(); err != nil {
				t.Fatalf("accepted what cannot be sent: %v", err)
			}
		}
		if second, err := decode(first.encode()); err != nil || !reflect.DeepEqual(first, second) {
			t.Fatalf("%+v came back as %+v, %v", first, second, err)
		}
	})
}
