//go:build linux

package conn_test

import (
	"bytes"
	"errors"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs"
)

func describe(t *testing.T, owner *conn.Conn, memory []byte, access conn.Access) conn.Descriptor {
	t.Helper()
	d, err := owner.Describe(testbed.Context(t), testbed.Register(t, memory, access).All())
	testbed.Must(t, err)
	return d
}

func TestWaitingCallsProveThatAWriteArrived(t *testing.T) {
	calls := map[string]func(*testing.T, *conn.Conn, conn.Op) error{
		"Write": func(t *testing.T, c *conn.Conn, write conn.Op) error { return c.Do(testbed.Context(t), write) },
		"Flush": func(t *testing.T, c *conn.Conn, write conn.Op) error {
			testbed.Must(t, c.Post(write))
			return c.Flush(testbed.Context(t))
		},
	}
	for kind, cfg := range map[string]conn.Config{"managed": {}, "raw": {Raw: &conn.RawConfig{}}} {
		for name, call := range calls {
			t.Run(kind+" "+name, func(t *testing.T) {
				p := testbed.Connect(t, cfg, cfg)
				want, target := testbed.Payload(1, 100<<10), make([]byte, 100<<10)
				write := conn.Op{Kind: conn.OpWrite, Local: []conn.Slice{testbed.Register(t, want, 0).All()}}
				write.Remote = describe(t, p.Server.Conn, target, conn.RemoteRead|conn.RemoteWrite)
				testbed.Must(t, call(t, p.Client.Conn, write))
				if testenv.OnSIW() && cfg.Raw != nil {
					// siw cannot give the proof, so only a later Read shows the arrival.
					last := testbed.Register(t, make([]byte, 1), conn.LocalWrite)
					testbed.Must(t, p.Client.Read(testbed.Context(t), write.Remote, 0, last.All()))
				}
				// The race detector cannot see through the link, so this goes by the peer's loop.
				testbed.Usage(t, p.Server.Reactor())
				if !bytes.Equal(target, want) {
					t.Fatal("the call returned before its bytes had arrived")
				}
				write.Remote.Key ^= 0x5500
				write.Local = []conn.Slice{testbed.Register(t, want[:8], 0).All()}
				err := call(t, p.Client.Conn, write)
				switch {
				case !testenv.OnSIW():
					wantError(t, err, verbs.ErrAccess)
				case cfg.Raw == nil:
					wantError(t, err, conn.ErrPeerDisconnected)
				default:
					// siw only disconnects, which is how a raw connection ends in any case.
					testbed.Receive(t, p.Client.Done())
				}
			})
		}
	}
}

func TestWriteThatNothingCouldProveIsRefused(t *testing.T) {
	p := testbed.Connect(t, conn.Config{ReadDepth: -1, Raw: &conn.RawConfig{}}, conn.Config{Raw: &conn.RawConfig{}})
	ctx, source := testbed.Context(t), testbed.Register(t, make([]byte, 8), 0).All()
	target := describe(t, p.Server.Conn, make([]byte, 8), conn.RemoteWrite)
	var want error
	if p.Client.Info().Transport == verbs.IWARP && !testenv.OnSIW() {
		want = errors.ErrUnsupported
	}
	testbed.Must(t, p.Client.Flush(ctx))
	wantError(t, p.Client.Write(ctx, target, 0, source), want)
	testbed.Must(t, p.Client.Post(conn.Op{Kind: conn.OpWrite, Local: []conn.Slice{source}, Remote: target}))
	wantError(t, p.Client.Flush(ctx), want)
	p.Finish(t)
}

// Without heartbeats, an answer that waited for the peer's next frame would never come.
func TestManagedWritesAreProvenWithoutReadsCreditsOrHeartbeats(t *testing.T) {
	const writers, writes = 8, 20
	cfg := conn.Config{ReadDepth: -1, HeartbeatTimeout: -1, MaxWindow: 1, OnMessage: func(*conn.Conn, conn.Message) {}}
	p := testbed.Connect(t, cfg, cfg)
	ctx, source := testbed.Context(t), testbed.Register(t, make([]byte, 8), 0).All()
	p.Server.Pause()
	testbed.Must(t, p.Client.Send([]byte("takes the only credit")))
	done := make(chan error, 2*writers)
	for from, to := range map[*conn.Conn]*conn.Conn{p.Client.Conn: p.Server.Conn, p.Server.Conn: p.Client.Conn} {
		target := describe(t, to, make([]byte, 8), conn.RemoteWrite)
		write := conn.Op{Kind: conn.OpWrite, Local: []conn.Slice{source}, Remote: target}
		for range writers {
			go func() {
				var err error
				for range writes {
					err = errors.Join(err, from.Do(ctx, write), from.Post(write), from.Flush(ctx))
				}
				done <- err
			}()
		}
	}
	for range 2 * writers {
		testbed.Must(t, testbed.Receive(t, done))
	}
	p.Server.Resume()
	p.Finish(t)
}

func TestNothingThatChangesMemoryPassesARead(t *testing.T) {
	size := testbed.Scale(16<<20, 1<<20)
	followers := map[string]func(*conn.Conn, conn.Op) error{
		"a small message": func(c *conn.Conn, _ conn.Op) error { return c.Send([]byte("you may reuse it")) },
		"a large message": func(c *conn.Conn, _ conn.Op) error { return c.Send(make([]byte, 8<<10)) },
		"a close":         func(c *conn.Conn, _ conn.Op) error { return c.Close() },
		"a Write":         func(c *conn.Conn, overwrite conn.Op) error { return c.Post(overwrite) },
	}
	for name, follow := range followers {
		t.Run(name, func(t *testing.T) {
			want := testbed.Payload(2, size)
			source, sink := bytes.Clone(want), make([]byte, size)
			reuse := func(*conn.Conn) { clear(source) }
			p := testbed.Connect(t, conn.Config{}, conn.Config{OnPeerClose: reuse, OnMessage: func(c *conn.Conn, _ conn.Message) { reuse(c) }})
			remote, done := describe(t, p.Server.Conn, source, conn.RemoteRead|conn.RemoteWrite), make(chan error, 1)
			zeros := testbed.Register(t, make([]byte, 64), 0).All()
			testbed.Must(t, p.Client.Post(conn.Op{
				Kind: conn.OpRead, Remote: remote, Local: []conn.Slice{testbed.Register(t, sink, conn.RemoteWrite).All()},
				Done: func(err error) { done <- err },
			}))
			testbed.Must(t, follow(p.Client.Conn, conn.Op{Kind: conn.OpWrite, Remote: remote, Offset: uint64(size - 64), Local: []conn.Slice{zeros}}))
			testbed.Must(t, testbed.Receive(t, done))
			if !bytes.Equal(sink, want) {
				t.Fatal("the Read returned bytes that were written after it")
			}
		})
	}
}

func TestMessageThatMayPassARead(t *testing.T) {
	source, sink := testbed.Payload(1, 64), make([]byte, 64)
	p := testbed.Connect(t, conn.Config{}, conn.Config{OnMessage: func(*conn.Conn, conn.Message) {}})
	remote, local := describe(t, p.Server.Conn, source, conn.RemoteRead), testbed.Register(t, sink, conn.RemoteWrite)
	testbed.Must(t, p.Client.Read(t.Context(), remote, 0, local.All()))
	// Each pair would otherwise have a round trip, and so a turn of the loop, to itself.
	const pairs = 8
	started := make(chan uint64, pairs)
	read := conn.Op{Kind: conn.OpRead, Remote: remote, Local: []conn.Slice{local.All()}, Done: func(error) { started <- p.Client.Stats().Reads }}
	var ops []conn.Op
	for range pairs {
		ops = append(ops, read, conn.Op{Kind: conn.OpSend, Header: []byte("unrelated"), PassReads: true})
	}
	testbed.Must(t, p.Client.Post(ops...))
	if testbed.Receive(t, started) <= 2 {
		t.Error("a message held the second Read back until the first had finished")
	}
}
