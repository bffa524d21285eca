//go:build linux

package integration

import (
	"bytes"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// hasOneSegment reports whether the device can neither gather nor scatter.
func hasOneSegment(t *testing.T, r *reactor.Reactor) bool {
	t.Helper()
	devices, err := r.Devices(bed.Context(t))
	bed.Must(t, err)
	return devices[0].Limits.Segments == 1
}

func TestRawMessagesAndPrivateDataPassUnchanged(t *testing.T) {
	testenv.CheckLeaks(t)
	raw := &conn.RawConfig{ReceiveSize: 100 << 10, ReceiveDepth: 2}
	hello := bed.Payload(1, 56)
	p := bed.Connect(t, conn.Config{Raw: raw, PrivateData: hello}, conn.Config{Raw: raw, OnMessage: bed.Echo})
	got := p.Server.Info().PeerData
	if !bytes.Equal(got, hello) {
		t.Errorf("the private data is %x", got)
	}
	for i, size := range []int{0, 16, 500, 4096, 4097, 100 << 10, 1, 2, 3} {
		bed.Must(t, p.Client.Send(bed.Payload(i, size)))
		p.Client.Expect(t, bed.Payload(i, size))
	}
	r := register(t, bed.Payload(2, 900), 0)
	gathered := conn.Op{Kind: conn.OpSend, Local: scatter(r, 3)}
	if hasOneSegment(t, p.Client.Reactor()) {
		wantIs(t, p.Client.Post(gathered), conn.ErrInvalid)
		gathered.Local = scatter(r, 1)
	}
	bed.Must(t, p.Client.Do(bed.Context(t), gathered))
	p.Client.Expect(t, r.Bytes())
	bed.Must(t, p.Server.Flush(bed.Context(t)))
	p.Finish(t)
}

func TestRawMessagesComeBeforeTheClose(t *testing.T) {
	const messages = 50
	p := bed.Connect(t, conn.Config{Raw: &conn.RawConfig{}}, conn.Config{Raw: &conn.RawConfig{}})
	for i := range messages {
		bed.Must(t, p.Client.Send(bed.Payload(i, 300)))
	}
	p.Finish(t)
	for i := range messages {
		p.Server.Expect(t, bed.Payload(i, 300))
	}
}

func TestRawReceivesGoIntoTheApplicationsLists(t *testing.T) {
	heads, bodies := register(t, make([]byte, 8), conn.LocalWrite), register(t, make([]byte, 32), conn.LocalWrite)
	got := make(chan string, 3)
	server := conn.Config{
		Raw: &conn.RawConfig{Scatter: func(*conn.Conn) [][]conn.Slice {
			return [][]conn.Slice{{heads.Slice(0, 4), bodies.Slice(0, 16)}, {heads.Slice(4, 4), bodies.Slice(16, 16)}}
		}},
		OnMessage: func(c *conn.Conn, m conn.Message) {
			list, length := m.Scatter()
			got <- string(m.Bytes()) + "|" + string(bodies.Slice(16*list, length-4).Bytes())
			_ = c.Send(nil)
		},
	}
	near, far := bed.Reactor(t, reactor.Config{}), bed.Reactor(t, reactor.Config{})
	if hasOneSegment(t, near) {
		_, err := conn.Dial(bed.Context(t), near, bed.Listen(t, far, conn.Config{Raw: &conn.RawConfig{}}).Addr().String(), server)
		wantIs(t, err, conn.ErrInvalid)
		return
	}
	p := bed.ConnectOn(t, near, far, conn.Config{Raw: &conn.RawConfig{}}, server)
	for _, want := range []string{"HEAD|one", "head|second", "more|and the third"} {
		bed.Must(t, p.Client.Send([]byte(want[:4]+want[5:])))
		got := bed.Receive(t, got)
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
		p.Client.Expect(t, nil)
	}
	bed.Must(t, p.Server.Flush(bed.Context(t)))
	p.Finish(t)
}

func TestImmediateData(t *testing.T) {
	values := make(chan uint32, 2)
	p := bed.Connect(t, conn.Config{Raw: &conn.RawConfig{}}, conn.Config{Raw: &conn.RawConfig{}, OnMessage: func(_ *conn.Conn, m conn.Message) {
		value, ok := m.Immediate()
		if ok {
			values <- value
		}
	}})
	target := register(t, make([]byte, 4), conn.RemoteWrite)
	err := p.Client.Post(
		conn.Op{Kind: conn.OpSend, Immediate: 0x01020304, HasImmediate: true},
		conn.Op{
			Kind: conn.OpWrite, Local: []conn.Slice{register(t, []byte("data"), 0).All()},
			Remote: describe(t, p.Server.Conn, target.All()), Immediate: 7, HasImmediate: true,
		},
	)
	if supported(t, p.Client.Info().Capabilities.Immediate, err) {
		first, second := bed.Receive(t, values), bed.Receive(t, values)
		if first != 0x01020304 || second != 7 || string(target.Bytes()) != "data" {
			t.Errorf("got %#x and %#x, with %q written", first, second, target.Bytes())
		}
	}
}

func TestRawFloodHarmsNoManagedConnection(t *testing.T) {
	managed := bed.Connect(t, conn.Config{}, echo)
	raw := &conn.RawConfig{ReceiveDepth: 4}
	flood := bed.ConnectOn(t, managed.Client.Reactor(), managed.Server.Reactor(), conn.Config{Raw: raw}, conn.Config{Raw: raw})
	flood.Server.Pause()
	for round := range 20 {
		for range 100 {
			// On iWARP the flood ends its own connection; elsewhere it waits.
			_ = flood.Client.Send(make([]byte, 1000))
		}
		bed.Must(t, managed.Client.Send(bed.Payload(round, 10_000)))
		managed.Client.Expect(t, bed.Payload(round, 10_000))
	}
	flood.Client.Abort()
	managed.Finish(t)
}
