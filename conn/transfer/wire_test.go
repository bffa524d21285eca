package transfer

import (
	"bytes"
	"encoding/hex"
	"errors"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
)

func examples() map[string]message {
	key, _ := conn.Descriptor{Addr: 0x1000, Length: 5, Key: 0xab01}.MarshalBinary()
	extent := appendExtent(nil, Range{Remote: 3, Length: 2})
	return map[string]message{
		"03 00 0000000000000007 0000000000000000 0000000000000000 6b76":                                        {kind: kindOpen, id: 7, body: []byte("kv")},
		"04 07 0000000000000007 0000000000000001 0000000000000005 0000000000000002":                            {kind: kindGrant, code: mayRead | mayWrite | mayLend, id: 7, ref: 1, size: 5, body: []byte{7: 2}},
		"12 00 0000000000000007 0000000000000000 0000000000000000 0000000000001000 0000000000000005 0000ab01":  {kind: kindKeys, id: 7, body: key},
		"16 00 0000000000000009 0000000000000000 0000000000000000 0000000000000002 0000000000000005 0002 6b76": {kind: kindListed, id: 9, body: appendEntry(nil, Entry{"kv", 5, 2})},
		"0b 00 0000000000000008 0000000000000007 0000000000000001 0000000000000003 00000002 6869":              {kind: kindPut, id: 8, ref: 7, size: 1, body: append(extent, "hi"...)},
		"08 05 0000000000000008 0000000000000000 0000000000000000":                                             {kind: kindAck, code: statusFault, id: 8},
	}
}

func TestWireExamples(t *testing.T) {
	for want, m := range examples() {
		got := hex.EncodeToString(m.encode())
		if got != strings.ReplaceAll(want, " ", "") {
			t.Errorf("got %s; want %s", got, want)
		}
		_, err := parse(m.encode())
		if err != nil {
			t.Error(err)
		}
	}
}

// Whatever parse takes must be safe to use as the two ends use it.
func FuzzParse(f *testing.F) {
	for _, m := range examples() {
		f.Add(m.encode())
	}
	f.Add(hello(1, token{}, []byte("me")).encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := parse(b)
		if err != nil {
			if !errors.Is(err, conn.ErrProtocol) {
				t.Fatal(err)
			}
			return
		}
		if !bytes.Equal(m.encode(), b) {
			t.Fatal("the message does not encode to its own bytes")
		}
		switch m.kind {
		case kindHello:
			_, _ = token(m.body), m.credential()
		case kindListed:
			_, _ = m.appendEntries(nil)
		case kindKeys:
			keys, err := m.keys(m.size)
			if err == nil && len(keys) > 0 && uint64((m.size-1)%keySpan) >= keys[(m.size-1)/keySpan].Length {
				t.Fatal("no key covers the last byte")
			}
		case kindGet, kindPut:
			room := make([]byte, maxMessage-headerSize)
			if m.kind == kindPut {
				room = slices.Clip(m.data())
			}
			for i := range m.size {
				_, length := m.extent(i)
				room = room[length:]
			}
		default:
			err := statusError(m)
			if err != nil && strings.ContainsAny(err.Error(), "\n\x1b") {
				t.Fatalf("the peer's text is not quoted: %q", err)
			}
		}
	})
}

func TestRangesAreMergedAndSliced(t *testing.T) {
	local, err := conn.Register(make([]byte, 100), 0)
	if err != nil {
		t.Fatal(err)
	}
	defer local.Close()
	ranges := []Range{{10, 30, 10}, {50, keySpan - 4, 10}, {0, 20, 10}, {7, 7, 0}, {20, 40, 30}, {90, 70, 5}}
	p, total, err := newPlan(Batch{Local: local, Ranges: ranges}, true)
	if err != nil || total != 65 {
		t.Fatal(total, err)
	}
	var got [][]Range
	for len(p) > 0 {
		taken, _ := p.take(32)
		p.putBack(taken)
		taken, _ = p.take(32)
		got = append(got, taken)
	}
	want := [][]Range{{{0, 20, 32}}, {{32, 52, 18}, {90, 70, 5}}, {{50, keySpan - 4, 4}, {54, keySpan, 6}}}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %v; want %v", got, want)
	}
}

func TestQuotaFollowsTheRate(t *testing.T) {
	q := quota{limit: minQuota}
	for _, rate := range []float64{10e6, 100e6, 4e6, 10e9, 1e5} {
		for range 200 {
			q.used = q.limit
			q.adjust(q.sliceSize(), time.Millisecond+time.Duration(float64(q.used)/rate*float64(time.Second)))
		}
		want := min(max(rate*queueDelay.Seconds(), minQuota), maxQuota)
		got := float64(q.limit)
		if got < want/2 || got > 2*want {
			t.Errorf("at %g bytes a second the quota is %g; want about %g", rate, got, want)
		}
	}
}

func TestMessagesReplaceReadsThatWouldWaitForRoundTrips(t *testing.T) {
	for _, c := range []struct {
		roundTrip             time.Duration
		page, ranges, batches int
		want                  bool
	}{
		{50 * time.Microsecond, 4 << 10, 4096, 1, false},
		{2 * time.Millisecond, 4 << 10, 4096, 1, true},
		{2 * time.Millisecond, 4 << 10, 1, 4096, true},
		{2 * time.Millisecond, 64 << 10, 4096, 1, false},
		{20 * time.Millisecond, 64 << 10, 256, 1, true},
		{20 * time.Millisecond, 4 << 10, 100, 1, false},
		{20 * time.Millisecond, 1 << 30, 1, 1000, false},
	} {
		batch := &Transfer{total: int64(c.page * c.ranges), ranges: c.ranges}
		k := &connection{link: &link{client: &Client{unmoved: int64(c.batches) * batch.total}}, quota: quota{greeting: c.roundTrip}}
		k.info.ReadDepth = defaultReadDepth
		if k.mustCopy(batch) != c.want {
			t.Errorf("%+v: got the opposite", c)
		}
	}
}
