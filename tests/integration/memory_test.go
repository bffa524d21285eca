//go:build linux

package integration

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

func register(t *testing.T, mem []byte, access conn.Access) *conn.Region {
	t.Helper()
	r, err := conn.Register(mem, access)
	bed.Must(t, err)
	t.Cleanup(func() {
		_ = r.Close()
		bed.Receive(t, r.Done())
	})
	return r
}

// sink registers memory for the Reads of c to land in.
func sink(t *testing.T, c bed.End, mem []byte) *conn.Region {
	t.Helper()
	if c.Info().Capabilities.ReadNeedsRemoteWrite {
		return register(t, mem, conn.RemoteWrite)
	}
	return register(t, mem, conn.LocalWrite)
}

func describe(t *testing.T, c *conn.Conn, s conn.Slice) conn.Descriptor {
	t.Helper()
	d, err := c.Describe(bed.Context(t), s)
	bed.Must(t, err)
	// It reaches a real peer as bytes.
	encoded, _ := d.MarshalBinary()
	var decoded conn.Descriptor
	bed.Must(t, decoded.UnmarshalBinary(encoded))
	return decoded
}

// supported reports whether a call could work, and checks that otherwise it says so.
func supported(t *testing.T, capable bool, err error) bool {
	t.Helper()
	if capable {
		bed.Must(t, err)
	} else {
		wantIs(t, err, errors.ErrUnsupported)
	}
	return capable
}

func scatter(r *conn.Region, pieces int) (list []conn.Slice) {
	size := len(r.Bytes()) / pieces
	for i := range pieces {
		list = append(list, r.Slice(i*size, size))
	}
	return list
}

func TestReadAndWriteAtOffsetsWithLists(t *testing.T) {
	testenv.CheckLeaks(t)
	p, ctx := bed.Connect(t, conn.Config{}, conn.Config{}), bed.Context(t)
	remote := register(t, bed.Payload(1, 100_000), conn.RemoteRead|conn.RemoteWrite)
	d := describe(t, p.Server.Conn, remote.Slice(1000, 99_000))

	local := sink(t, p.Client, make([]byte, 90_000))
	bed.Must(t, p.Client.Read(ctx, d, 500, scatter(local, 9)...))
	if !bytes.Equal(local.Bytes(), bed.Payload(1, 100_000)[1500:91_500]) {
		t.Fatal("the Read fetched the wrong bytes")
	}

	source := register(t, bed.Payload(2, 9000), 0)
	bed.Must(t, p.Client.Post(
		conn.Op{Kind: conn.OpWrite, Local: scatter(source, 9), Remote: d, Offset: 7},
		conn.Op{Kind: conn.OpSend, Header: []byte("written")},
	))
	p.Server.Expect(t, []byte("written"))
	want := bed.Payload(1, 100_000)
	copy(want[1007:], source.Bytes())
	if !bytes.Equal(remote.Bytes(), want) {
		t.Fatal("the message overtook the Write, or that went astray")
	}
	p.Finish(t)
}

func TestReadsBeyondTheDepthAreQueued(t *testing.T) {
	const reads = 300
	p := bed.Connect(t, conn.Config{ReadDepth: 2}, conn.Config{})
	remote, local := register(t, bed.Payload(1, reads*8), conn.RemoteRead), sink(t, p.Client, make([]byte, reads*8))
	d := describe(t, p.Server.Conn, remote.All())
	var ops []conn.Op
	for i, s := range scatter(local, reads) {
		ops = append(ops, conn.Op{Kind: conn.OpRead, Local: []conn.Slice{s}, Remote: d, Offset: uint64(8 * i)})
	}
	bed.Must(t, p.Client.Post(ops...))
	bed.Must(t, p.Client.Flush(bed.Context(t)))
	if !bytes.Equal(local.Bytes(), remote.Bytes()) {
		t.Error("Flush returned before the silent Reads had finished")
	}
	p.Finish(t)
}

func TestFlushCoversUnsignalledSends(t *testing.T) {
	p := bed.Connect(t, conn.Config{}, conn.Config{})
	bed.Must(t, p.Client.Send([]byte("inline")))
	p.Server.Expect(t, []byte("inline"))
	bed.Must(t, p.Client.Flush(bed.Context(t)))
	bed.Must(t, p.Client.Flush(bed.Context(t)))
	p.Finish(t)
}

func TestFencedWriteCarriesWhatTheReadFetched(t *testing.T) {
	p := bed.Connect(t, conn.Config{}, conn.Config{})
	const half = 256 << 10
	remote := register(t, append(bed.Payload(1, half), make([]byte, half)...), conn.RemoteRead|conn.RemoteWrite)
	d, bounce := describe(t, p.Server.Conn, remote.All()), []conn.Slice{sink(t, p.Client, make([]byte, half)).All()}
	bed.Must(t, p.Client.Post(
		conn.Op{Kind: conn.OpRead, Local: bounce, Remote: d},
		conn.Op{Kind: conn.OpWrite, Local: bounce, Remote: d, Offset: half, Fence: true},
		conn.Op{Kind: conn.OpSend, Solicited: true},
	))
	p.Server.Expect(t, nil)
	if !bytes.Equal(remote.Bytes()[half:], remote.Bytes()[:half]) {
		t.Error("the Write started before the Read had finished")
	}
}

func TestAtomics(t *testing.T) {
	p, ctx := bed.Connect(t, conn.Config{}, conn.Config{}), bed.Context(t)
	counter, old := register(t, make([]byte, 64), conn.RemoteRead|conn.RemoteAtomic), register(t, make([]byte, 8), conn.LocalWrite)
	op := conn.Op{Kind: conn.OpFetchAdd, Local: []conn.Slice{old.All()}, Operand: 5}
	if !p.Client.Info().Capabilities.Atomics {
		wantIs(t, p.Client.Do(ctx, op), errors.ErrUnsupported)
		return
	}
	op.Remote = describe(t, p.Server.Conn, counter.All())
	bed.Must(t, p.Client.Do(ctx, op))
	op.Kind, op.Compare, op.Operand = conn.OpCompareSwap, 5, 42
	bed.Must(t, p.Client.Do(ctx, op))
	was, is := binary.NativeEndian.Uint64(old.Bytes()), binary.NativeEndian.Uint64(counter.Bytes())
	if was != 5 || is != 42 {
		t.Errorf("the counter was %d and is %d", was, is)
	}
}

func TestGatheredSendCopiesOnlyItsHeader(t *testing.T) {
	testenv.CheckLeaks(t)
	p := bed.Connect(t, conn.Config{}, conn.Config{})
	for i, tc := range []struct{ size, pieces int }{{30, 1}, {300, 3}, {500, 50}, {20_000, 2}, {400_000, 4}, {400_000, 100}} {
		r := register(t, bed.Payload(i, tc.size), 0)
		before := p.Client.Stats().BytesCopied
		bed.Must(t, p.Client.Do(bed.Context(t), conn.Op{Kind: conn.OpSend, Header: []byte("head"), Local: scatter(r, tc.pieces)}))
		p.Server.Expect(t, append([]byte("head"), r.Bytes()...))
		copied := p.Client.Stats().BytesCopied - before
		if copied != 4 {
			t.Errorf("%d bytes of %+v were copied", copied, tc)
		}
	}
	p.Finish(t)
}

func TestPinnedRegionIsRegisteredBeforeItsFirstUse(t *testing.T) {
	testenv.CheckLeaks(t)
	near, r := bed.Reactor(t, reactor.Config{}), register(t, bed.Payload(1, 1000), 0)
	bed.Must(t, r.Pin(bed.Context(t), near))
	pinned := bed.Usage(t, near).Regions
	p := bed.ConnectOn(t, near, bed.Reactor(t, reactor.Config{}), conn.Config{}, conn.Config{})
	bed.Must(t, p.Client.Do(bed.Context(t), conn.Op{Kind: conn.OpSend, Local: []conn.Slice{r.All()}}))
	p.Server.Expect(t, r.Bytes())
	used := bed.Usage(t, near).Regions
	if pinned == 0 || used != pinned {
		t.Errorf("the region had %d registrations, and after its use %d", pinned, used)
	}
	bed.Must(t, near.Shutdown(bed.Context(t)))
	wantIs(t, r.Pin(bed.Context(t), near), reactor.ErrClosed)
}

func mapFile(t *testing.T, content []byte) (*os.File, []byte) {
	t.Helper()
	// In the guest, only this folder is on a file system whose pages can be pinned.
	dir, err := os.MkdirTemp("/dev/shm", "mapped")
	bed.Must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	file, err := os.Create(filepath.Join(dir, "file"))
	bed.Must(t, err)
	_, err = file.Write(content)
	bed.Must(t, err)
	mem, err := unix.Mmap(int(file.Fd()), 0, len(content), unix.PROT_READ, unix.MAP_SHARED)
	bed.Must(t, err)
	t.Cleanup(func() { _, _ = unix.Munmap(mem), file.Close() })
	return file, mem
}

func TestReadOnlyMappingIsASourceOnAnyConnection(t *testing.T) {
	content := bed.Payload(1, 300_000)
	_, mem := mapFile(t, content)
	r := register(t, mem, 0)
	pairs := []*bed.Pair{bed.Connect(t, conn.Config{}, conn.Config{}), bed.Connect(t, conn.Config{}, conn.Config{})}
	for _, p := range pairs {
		bed.Must(t, p.Client.Do(bed.Context(t), conn.Op{Kind: conn.OpSend, Local: []conn.Slice{r.All()}}))
		p.Server.Expect(t, content)
	}
	bed.Must(t, r.Release(bed.Context(t)))
	for _, p := range pairs {
		n := bed.Usage(t, p.Client.Reactor()).Regions
		if n != 0 {
			t.Errorf("%d regions are still registered", n)
		}
		wantIs(t, p.Client.Post(conn.Op{Kind: conn.OpSend, Local: []conn.Slice{r.All()}}), conn.ErrInvalid)
		p.Finish(t)
	}
}

func TestTruncatedMappingFailsTheOperationNotTheProcess(t *testing.T) {
	for _, size := range []int{100, 8 << 10, 1 << 20} {
		file, mem := mapFile(t, make([]byte, size))
		bed.Must(t, file.Truncate(0))
		p := bed.Connect(t, conn.Config{}, conn.Config{})
		if p.Client.Do(bed.Context(t), conn.Op{Kind: conn.OpSend, Local: []conn.Slice{register(t, mem, 0).All()}}) == nil {
			t.Errorf("sending %d bytes that are gone succeeded", size)
		}
		bed.Dial(t, p.Client.Reactor(), p.Listener, conn.Config{})
	}
}

func TestInvalidOperationsAreRefusedWhole(t *testing.T) {
	p := bed.Connect(t, conn.Config{}, conn.Config{})
	readOnly, writable := register(t, make([]byte, 64), 0), sink(t, p.Client, make([]byte, 64))
	remote := conn.Descriptor{Length: 64}
	for name, op := range map[string]conn.Op{
		"no kind":             {},
		"zero slice":          {Kind: conn.OpSend, Local: make([]conn.Slice, 1)},
		"outside the region":  {Kind: conn.OpSend, Local: []conn.Slice{readOnly.Slice(60, 5)}},
		"negative offset":     {Kind: conn.OpSend, Local: []conn.Slice{readOnly.Slice(-1, 5)}},
		"read-only sink":      {Kind: conn.OpRead, Local: []conn.Slice{readOnly.All()}, Remote: remote},
		"past the descriptor": {Kind: conn.OpRead, Local: []conn.Slice{writable.All()}, Remote: remote, Offset: 1},
		"wrapping offset":     {Kind: conn.OpWrite, Local: []conn.Slice{writable.All()}, Remote: remote, Offset: 1<<64 - 1},
		"too many slices":     {Kind: conn.OpSend, Local: slices.Repeat([]conn.Slice{readOnly.All()}, 1025)},
	} {
		err := p.Client.Post(conn.Op{Kind: conn.OpSend, Local: []conn.Slice{readOnly.All()}}, op)
		if !errors.Is(err, conn.ErrInvalid) {
			t.Errorf("%s: got %v", name, err)
		}
	}
	_, err := p.Client.Describe(bed.Context(t), register(t, make([]byte, 64), conn.LocalWrite).All())
	wantIs(t, err, conn.ErrInvalid)
	p.Finish(t)
	n := len(p.Server.Messages)
	if n != 0 {
		t.Errorf("%d messages of refused batches were sent", n)
	}
}

func TestDoneIsCalledOnceAndBeforeOnCloseOnFailure(t *testing.T) {
	const ops = 40
	p := bed.Connect(t, conn.Config{}, conn.Config{})
	p.Server.Pause()
	r, results := register(t, make([]byte, 64<<10), 0), make(chan error, 2*ops)
	for range ops {
		bed.Must(t, p.Client.Post(conn.Op{Kind: conn.OpSend, Local: []conn.Slice{r.All()}, Done: func(err error) { results <- err }}))
	}
	p.Server.Abort()
	_ = bed.Receive(t, p.Client.Closed)
	if len(results) != ops {
		t.Fatalf("%d of %d operations had reported by OnClose", len(results), ops)
	}
	var last error
	for range ops {
		last = <-results
	}
	_ = wantAs[*conn.ClosedError](t, last)
}

func TestCancelledOperationThatNeverStartedFreesItsMemory(t *testing.T) {
	p := bed.Connect(t, conn.Config{MaxBacklog: 1 << 30}, conn.Config{})
	p.Server.Pause()
	for range 1000 {
		bed.Must(t, p.Client.Send(make([]byte, 4000)))
	}
	r := register(t, []byte("withdrawn"), 0)
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error)
	go func() { result <- p.Client.Do(ctx, conn.Op{Kind: conn.OpSend, Local: []conn.Slice{r.All()}}) }()
	bed.Until(t, "it is queued", func() bool { return p.Client.Stats().MessagesSent == 1001 })
	cancel()
	err := bed.Receive(t, result)
	if err != context.Canceled { //nolint:errorlint // It must not be an InFlightError.
		t.Fatalf("got %v", err)
	}
	bed.Must(t, r.Release(bed.Context(t)))
	p.Server.Resume()
	p.Finish(t)
	n := len(p.Server.Messages)
	if n != 1000 {
		t.Errorf("%d messages arrived", n)
	}
}

func TestWindowEndsInEachOfFourWays(t *testing.T) {
	for name, end := range map[string]func(*testing.T, *bed.Pair, *conn.Region, *conn.Window){
		"revoked": func(t *testing.T, _ *bed.Pair, _ *conn.Region, w *conn.Window) { bed.Must(t, w.Revoke(bed.Context(t))) },
		"region released": func(t *testing.T, _ *bed.Pair, r *conn.Region, _ *conn.Window) {
			bed.Must(t, r.Release(bed.Context(t)))
		},
		"aborted": func(_ *testing.T, p *bed.Pair, _ *conn.Region, _ *conn.Window) { p.Server.Abort() },
		"by the peer": func(t *testing.T, p *bed.Pair, _ *conn.Region, w *conn.Window) {
			bed.Must(t, p.Client.Post(conn.Op{Kind: conn.OpSend, Header: []byte("done"), Invalidate: true, Remote: w.Descriptor()}))
			p.Server.Expect(t, []byte("done"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			p, ctx := bed.Connect(t, conn.Config{}, conn.Config{}), bed.Context(t)
			lent, local := register(t, []byte("..........."), conn.LocalWrite), register(t, []byte("first again"), conn.LocalWrite)
			w, err := p.Server.Lend(ctx, lent.Slice(3, 5), conn.RemoteRead|conn.RemoteWrite)
			if !supported(t, p.Server.Info().Capabilities.Windows, err) {
				return
			}
			bed.Must(t, p.Client.Write(ctx, w.Descriptor(), 0, local.Slice(0, 5)))
			bed.Must(t, p.Client.Read(ctx, w.Descriptor(), 0, local.Slice(0, 5)))
			end(t, p, lent, w)
			bed.Receive(t, w.Done())
			_ = p.Client.Write(ctx, w.Descriptor(), 0, local.Slice(6, 5))
			receiveErr := bed.Receive(t, p.Client.Closed)
			if name != "aborted" {
				wantIs(t, receiveErr, verbs.ErrAccess)
			}
			_ = bed.Receive(t, p.Server.Closed)
			got := string(lent.Bytes())
			if got != "...first..." {
				t.Errorf("the lent memory holds %q", got)
			}
		})
	}
}

func TestWindowKeysDoNotRepeat(t *testing.T) {
	p, ctx := bed.Connect(t, conn.Config{}, conn.Config{}), bed.Context(t)
	r, seen := register(t, make([]byte, 8), 0), map[uint32]bool{}
	for range 300 {
		w, err := p.Server.Lend(ctx, r.All(), conn.RemoteRead)
		if !supported(t, p.Server.Info().Capabilities.Windows, err) {
			return
		}
		if seen[w.Descriptor().Key] {
			t.Fatalf("key %#x came again after %d loans", w.Descriptor().Key, len(seen))
		}
		seen[w.Descriptor().Key] = true
		bed.Must(t, w.Revoke(ctx))
	}
	p.Finish(t)
}

func TestRefusedAccessEndsOnlyThatConnection(t *testing.T) {
	bystander := bed.Connect(t, conn.Config{}, echo)
	near, far, ctx := bystander.Client.Reactor(), bystander.Server.Reactor(), bed.Context(t)
	secret := bed.Payload(1, 8192)
	guarded := func(access conn.Access) *conn.Region { return register(t, bytes.Clone(secret)[:4096], access) }
	cases := map[string]func(*bed.Pair) (*conn.Region, conn.Descriptor){
		"wrong key": func(p *bed.Pair) (*conn.Region, conn.Descriptor) {
			r := guarded(conn.RemoteWrite)
			d := describe(t, p.Server.Conn, r.All())
			d.Key ^= 0x55500
			return r, d
		},
		"released region": func(p *bed.Pair) (*conn.Region, conn.Descriptor) {
			r := guarded(conn.RemoteWrite)
			d := describe(t, p.Server.Conn, r.All())
			bed.Must(t, r.Release(ctx))
			return r, d
		},
		"out of bounds": func(p *bed.Pair) (*conn.Region, conn.Descriptor) {
			r := guarded(conn.RemoteWrite)
			d := describe(t, p.Server.Conn, r.All())
			d.Addr += 4090
			return r, d
		},
		"without the right": func(p *bed.Pair) (*conn.Region, conn.Descriptor) {
			r := guarded(conn.LocalWrite | conn.RemoteRead)
			return r, describe(t, p.Server.Conn, r.All())
		},
	}
	if bystander.Server.Info().Capabilities.Windows {
		cases["another connection's window"] = func(*bed.Pair) (*conn.Region, conn.Descriptor) {
			r := guarded(conn.LocalWrite)
			w, err := bystander.Server.Lend(ctx, r.All(), conn.RemoteWrite)
			bed.Must(t, err)
			return r, w.Descriptor()
		}
	}
	for name, setUp := range cases {
		p := bed.ConnectOn(t, near, far, conn.Config{}, conn.Config{})
		r, d := setUp(p)
		_ = p.Client.Write(ctx, d, 0, register(t, make([]byte, 64), 0).All())
		want := verbs.ErrAccess
		if testenv.OnSIW() && (name == "wrong key" || name == "released region") {
			// siw tells only the kernel's log of a key that it does not know.
			want = conn.ErrPeerDisconnected
		}
		// Which end learns the reason depends on the device.
		err := errors.Join(bed.Receive(t, p.Client.Closed), bed.Receive(t, p.Server.Closed))
		if !errors.Is(err, want) {
			t.Errorf("%s: the ends report %v", name, err)
		}
		if !bytes.Equal(r.Bytes(), secret[:4096]) {
			t.Errorf("%s: the memory changed", name)
		}
		bed.Must(t, bystander.Client.Send([]byte(name)))
		bystander.Client.Expect(t, []byte(name))
	}
}

func TestFailedReadCarriesStatusAndVendorCode(t *testing.T) {
	p := bed.Connect(t, conn.Config{}, conn.Config{})
	err := p.Client.Read(bed.Context(t), conn.Descriptor{Addr: 4096, Length: 8, Key: 0x123400}, 0, sink(t, p.Client, make([]byte, 8)).All())
	_ = wantAs[*conn.ClosedError](t, err)
	if testenv.OnSIW() {
		// siw only flushes the Read.
		return
	}
	failed := wantAs[*verbs.CompletionError](t, err)
	if failed.Status != verbs.StatusRemoteAccess {
		t.Errorf("got %v", failed)
	}
	wantText(t, err, "remote access error", "vendor code")
}
