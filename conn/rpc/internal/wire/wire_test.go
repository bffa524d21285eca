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

func span(state string) trace.SpanContext {
	parsed, _ := trace.ParseTraceState(state)
	return trace.NewSpanContext(trace.SpanContextConfig{
		TraceID: trace.TraceID{0: 0xaa, 15: 0xab}, SpanID: trace.SpanID{0: 0xcc, 7: 0xcd},
		TraceFlags: trace.FlagsSampled, TraceState: parsed, Remote: true,
	})
}

var fullCall = Call{
	Timeout: time.Second, Trace: span("a=b"), Baggage: "c=d", Metadata: Metadata{"k": {"v", "w"}},
	Buffer: Memory{conn.Descriptor{Addr: 0x1000, Length: 512, Key: 0xab01}, true}, Source: Memory{Descriptor: conn.Descriptor{Length: 7}},
}

func frame(kind Kind, flags uint8, id uint64, body []byte) []byte {
	return append(Header{kind, flags, id}.Append(nil), body...)
}

func callFrame(c Call, id uint64, method, body string) []byte {
	head, flags := c.Append(nil, method)
	return frame(KindCall, flags, id, append(head, body...))
}

func parseCall(b []byte) (c Call, method, body string, err error) {
	h, message, _, err := Parse(b)
	if err != nil {
		return c, "", "", err
	}
	name, rest, err := c.Parse(h.Flags, message)
	return c, string(name), string(rest), err
}

var golden = map[string][]byte{
	"01 00 0000000000000001 03 676574 6b": callFrame(Call{}, 1, "get", "k"),
	"01 1f 0000000000000002 000000003b9aca00 01 0000000000001000 0000000000000200 0000ab01 00 0000000000000000 0000000000000007 00000000 " +
		"aa0000000000000000000000000000ab cc000000000000cd 01 0003 613d62 0003 633d64 000c 0001 6b 0001 76 0001 6b 0001 77 03 676574": callFrame(fullCall, 2, "get", ""),
	"01 20 0000000000000003 03 676574":                         callFrame(Call{Stream: true}, 3, "get", ""),
	"02 01 0000000000000002":                                   frame(KindCancel, Expired, 2, nil),
	"03 00 0000000000000001 6f6b":                              frame(KindReply, 0, 1, []byte("ok")),
	"04 01 0000000000000001 00000194 6e6f":                     frame(KindFailure, uint8(Failed), 1, Failure{Failed, 404, "no"}.Append(nil)),
	"85 00 0000000000000003 00000005 6865":                     append(Header{KindData, 0, 3}.AppendSplit(nil, 5), "he"...),
	"20 00 0000000000000003 6c6c6f":                            frame(KindMore, 0, 3, []byte("llo")),
	"06 00 0000000000000003":                                   frame(KindEnd, 0, 3, nil),
	"07 00 0000000000000003 0006 0001 6b 0001 76":              frame(KindHeader, 0, 3, Metadata{"k": {"v"}}.Append(nil)),
	"08 00 0000000000000003 0000":                              frame(KindTrailer, 0, 3, Metadata{}.Append(nil)),
	"09 00 0000000000000002 0000000000000200":                  frame(KindWritten, 0, 2, AppendNumber(nil, 512)),
	"0a 00 0000000000000002 0000000000000005 0000000000000002": frame(KindPull, 0, 2, AppendNumber(AppendNumber(nil, 5), 2)),
	"0b 00 0000000000000002 0000000000000005 6869":             frame(KindBulk, 0, 2, append(AppendNumber(nil, 5), "hi"...)),
	"10 00 0000000000400000 0000000000001000":                  frame(KindReady, 0, 4<<20, AppendNumber(nil, 4096)),
	"11 00 0000000000000000":                                   frame(KindGoAway, 0, 0, nil),
	"12 00 0000000000000000 6e6f":                              frame(KindFatal, 0, 0, AppendText(nil, "no")),
	"13 00 0000000000000000 0006 0001 6b 0001 76":              frame(KindHello, 0, 0, Metadata{"k": {"v"}}.Append(nil)),
	"21 00 0000000000000003 0000000000010000":                  frame(KindCredit, 0, 3, AppendNumber(nil, 64<<10)),
	"22 00 0000000000100000":                                   frame(KindWindow, 0, 1<<20, nil),
	"23 00 0000000000080000":                                   frame(KindFlight, 0, 512<<10, nil),
	"24 00 0000000000000001":                                   frame(KindPing, 0, 1, nil),
	"25 00 0000000000000001 00000000000f4240":                  frame(KindPong, 0, 1, AppendNumber(nil, 1e6)),
}

func TestGoldenBytes(t *testing.T) {
	manual, err := os.ReadFile("../../../../docs/protocol.md")
	if err != nil {
		t.Fatal(err)
	}
	for want, got := range golden {
		if hex.EncodeToString(got) != strings.ReplaceAll(want, " ", "") {
			t.Errorf("encoded %x, not %s", got, want)
		}
		if !bytes.Contains(manual, []byte(want)) {
			t.Errorf("the manual lacks %s", want)
		}
	}
}

func TestStatusesKeepTheirNumbers(t *testing.T) {
	all := []Status{Failed, Panicked, TooLarge, Cancelled, DeadlinePassed, Exhausted, UnknownMethod, RequestTooLarge, Overloaded, ExpiredInQueue}
	if !slices.Equal(all, []Status{1, 2, 3, 4, 5, 6, 128, 129, 130, 131}) || Status(127).Refused() || !Status(255).Refused() {
		t.Errorf("the statuses are %v", all)
	}
}

func TestOnlyAWholeCallIsAccepted(t *testing.T) {
	whole := callFrame(fullCall, 1, "get", "")
	for size := range whole {
		got, _, _, err := parseCall(whole[:size:size])
		if err == nil {
			t.Errorf("%d of %d bytes decoded as %+v", size, len(whole), got)
		}
	}
	got, method, _, err := parseCall(whole)
	if err != nil || method != "get" || !reflect.DeepEqual(got, fullCall) {
		t.Errorf("got %q with %+v, %v", method, got, err)
	}
}

func TestFieldsAreReplacedInPlace(t *testing.T) {
	for _, timeout := range []time.Duration{0, time.Hour} {
		want, draft := fullCall, fullCall
		want.Timeout, draft.Timeout, draft.Buffer = timeout/2, timeout, Memory{}
		got, flags := draft.Append(nil, "get")
		SetMemory(got, flags, want.Buffer, want.Source)
		if timeout > 0 {
			SetTimeout(got, want.Timeout)
		}
		if !bytes.Equal(frame(KindCall, flags, 1, got), callFrame(want, 1, "get", "")) {
			t.Errorf("with a timeout of %v, got %x", timeout, got)
		}
	}
}

func TestLongTraceStateAndBaggageAreDropped(t *testing.T) {
	long := strings.Repeat("v", 200)
	call := Call{Trace: span("a=" + long + ",b=" + long + ",c=" + long), Baggage: strings.Repeat("v", MaxBaggage+1)}
	got, _, _, err := parseCall(callFrame(call, 1, "get", ""))
	if call.Trace.TraceState().Len() != 3 || err != nil || !got.Trace.Equal(span("")) || got.Baggage != "" {
		t.Errorf("got %+v, %v", got, err)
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
		got, _, err := ParseMetadata(c.m.Append(nil))
		if (sizeErr == nil) != c.fits || (err == nil && reflect.DeepEqual(got, c.m)) != c.fits {
			t.Errorf("want fits = %v, and got %v and %v", c.fits, sizeErr, err)
		}
	}
}

func FuzzCall(f *testing.F) {
	for _, frame := range golden {
		f.Add(frame)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		first, method, body, err := parseCall(slices.Clip(b))
		if err != nil {
			return
		}
		_, err = first.Metadata.Size()
		if err != nil || first.Timeout < 0 || method == "" {
			t.Fatalf("accepted %+v", first)
		}
		// The encoder leaves out what says nothing.
		if !first.Trace.IsValid() {
			first.Trace = trace.SpanContext{}
		}
		if len(first.Metadata) == 0 {
			first.Metadata = nil
		}
		if first.Buffer.Length == 0 && first.Source.Length == 0 {
			first.Buffer, first.Source = Memory{}, Memory{}
		}
		second, secondMethod, secondBody, err := parseCall(callFrame(first, 1, method, body))
		if err != nil || !reflect.DeepEqual(first, second) || method != secondMethod || body != secondBody {
			t.Fatalf("%+v came back as %+v, %v", first, second, err)
		}
	})
}
