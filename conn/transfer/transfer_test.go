//go:build linux

package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// bothWays runs a test with keys, and with messages.
func bothWays(t *testing.T, test func(*testing.T, transfer.RegionConfig)) {
	t.Run("keys", func(t *testing.T) { test(t, transfer.RegionConfig{SharedKey: true}) })
	t.Run("messages", func(t *testing.T) { test(t, transfer.RegionConfig{Unpinned: true}) })
}

// roundTrip writes pages in reverse order, and reads the region back whole.
func roundTrip(b *bed, remote *transfer.Remote, mem []byte, local *conn.Region) {
	b.t.Helper()
	const page = 16 << 10
	want, batch := make([]byte, len(mem)), transfer.Batch{Local: local}
	for at := 0; at < len(mem); at += page {
		r := transfer.Range{Local: at, Remote: len(mem) - page - at, Length: page}
		batch.Ranges = append(batch.Ranges, r)
		copy(want[r.Remote:], local.Bytes()[at:at+page])
	}
	succeeds(b.t, remote.Write(b.t.Context(), batch))
	same(b.t, "the server's memory", mem, want)
	succeeds(b.t, remote.Read(b.t.Context(), whole(local)))
	same(b.t, "the client's memory", local.Bytes(), want)
}

func TestBatchesUseEveryLink(t *testing.T) {
	bothWays(t, func(t *testing.T, cfg transfer.RegionConfig) {
		const size = 2 << 20
		b := newBed(t, setup{links: 3})
		mem := b.memory(1, size)
		remote := b.share(mem, cfg)
		roundTrip(b, remote, mem, b.register(b.memory(2, size), conn.RemoteWrite))
		want := transfer.LinkStats{BytesRead: size, BytesWritten: size}
		if cfg.Unpinned {
			want.BytesCopied = 2 * size
		}
		got := b.totals()
		if got != want || remote.Size() != size {
			t.Errorf("the links carried %+v of a region of %d; want %+v", got, remote.Size(), want)
		}
		b.useAll(remote)
	})
}

func TestManyTinyRanges(t *testing.T) {
	bothWays(t, func(t *testing.T, cfg transfer.RegionConfig) {
		count := testbed.Scale(100_000, 2000)
		b := newBed(t, setup{})
		mem, batch := b.memory(1, 2*count), transfer.Batch{Local: b.region(2, count)}
		want := bytes.Clone(mem)
		for i := range count {
			batch.Ranges, want[2*i] = append(batch.Ranges, transfer.Range{Local: i, Remote: 2 * i, Length: 1}), batch.Local.Bytes()[i]
		}
		succeeds(t, b.share(mem, cfg).Write(t.Context(), batch))
		same(t, "the server's memory", mem, want)
	})
}

func TestBadBatchesMoveNothing(t *testing.T) {
	b := newBed(t, setup{server: transfer.ServerConfig{OnNotice: func(transfer.Peer, []byte) { t.Error("a notice came") }}})
	mem, local := b.memory(1, 100), b.region(2, 50)
	remote := b.share(mem, transfer.RegionConfig{})
	for phrase, bad := range map[string]transfer.Range{
		"outside the local region of 50":   {Local: 41, Remote: 20, Length: 10},
		"outside the remote region of 100": {Local: 20, Remote: 91, Length: 10},
		"range 1: -1 bytes":                {Length: -1},
		"offset -1 are outside the local":  {Local: -1, Length: 1},
		"offset -1 are outside the remote": {Remote: -1, Length: 1},
		"range 1: 2 bytes":                 {Remote: math.MaxInt, Length: 2},
		"same destination":                 {Local: 9, Remote: 9, Length: 2},
	} {
		batch := transfer.Batch{Local: local, Ranges: []transfer.Range{{Length: 10}, bad}, Notice: []byte("never")}
		wantError(t, outcome(t, remote.Write(t.Context(), batch)), conn.ErrInvalid, phrase)
		wantError(t, outcome(t, remote.Read(t.Context(), batch)), conn.ErrInvalid, phrase)
	}
	wantError(t, outcome(t, remote.Read(t.Context(), transfer.Batch{Ranges: []transfer.Range{{Length: 1}}})), conn.ErrInvalid, "local region of 0")
	wantError(t, outcome(t, remote.Write(t.Context(), transfer.Batch{Notice: make([]byte, 4097)})), conn.ErrInvalid, "4096")
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	wantError(t, outcome(t, remote.Write(cancelled, whole(local))), context.Canceled)
	released := b.region(3, 10)
	testbed.Must(t, released.Release(t.Context()))
	wantError(t, outcome(t, remote.Write(t.Context(), whole(released))), conn.ErrInvalid, "released")

	succeeds(t, remote.Read(t.Context(), whole(b.region(4, 1))))
	same(t, "the server's memory", mem, testbed.Payload(1, 100))
	same(t, "the client's memory", local.Bytes(), testbed.Payload(2, 50))
}

func TestBadSettings(t *testing.T) {
	b := newBed(t, setup{})
	for phrase, cfg := range map[string]transfer.ClientConfig{
		"credential":    {Credential: make([]byte, 1025)},
		"1 Sources":     {Sources: []string{"lo"}},
		"OutageTimeout": {OutageTimeout: -1},
		"callbacks":     {Conn: conn.Config{OnMessage: testbed.Echo}},
		"Resume":        {Conn: conn.Config{Resume: time.Minute}},
		"Reconnect":     {Conn: conn.Config{Reconnect: true}},
	} {
		_, err := transfer.Dial(t.Context(), b.clientSide, b.addrs, cfg)
		wantError(t, err, conn.ErrInvalid, phrase)
	}
	_, err := transfer.Dial(t.Context(), b.clientSide, nil, transfer.ClientConfig{})
	wantError(t, err, conn.ErrInvalid, "0 addresses")
	_, err = transfer.Dial(t.Context(), b.clientSide, []string{b.addrs[0] + "," + b.addrs[0]}, transfer.ClientConfig{})
	wantError(t, err, conn.ErrInvalid, "comma")
	_, err = transfer.Dial(t.Context(), b.clientSide, []string{b.addrs[0], "no port"}, transfer.ClientConfig{})
	wantError(t, err, conn.ErrAddress)
	_, err = transfer.Listen(b.serverSide, []string{testenv.HostPort(0), "no port"}, transfer.ServerConfig{})
	wantError(t, err, conn.ErrAddress)

	_, err = b.server.Publish("write-only", nil, transfer.RegionConfig{Access: conn.RemoteWrite, SharedKey: true})
	wantError(t, err, conn.ErrInvalid, "SharedKey")
	b.publish("taken", nil, transfer.RegionConfig{})
	for name, access := range map[string]conn.Access{"taken": readWrite, "": readWrite, strings.Repeat("x", 1025): readWrite, "none": 0, "atomic": conn.RemoteAtomic} {
		_, err := b.server.Publish(name, nil, transfer.RegionConfig{Access: access})
		wantError(t, err, conn.ErrInvalid)
	}
}

func TestRightsOfEachPeer(t *testing.T) {
	b := newBed(t, setup{})
	mem, local := b.memory(1, 1<<16), b.region(2, 1<<16)
	b.publish("region", mem, transfer.RegionConfig{Allow: func(p transfer.Peer) conn.Access {
		if string(p.Credential) == "panic" || p.Addr.Addr() != testenv.Addr() {
			panic("as the test asked")
		}
		return map[string]conn.Access{"reader": conn.RemoteRead, "writer": conn.RemoteWrite | conn.RemoteAtomic}[string(p.Credential)]
	}})
	open := func(credential, name string) (*transfer.Remote, error) {
		return b.dial(transfer.ClientConfig{Credential: []byte(credential)}).Open(testbed.Context(t), name)
	}
	_, err := open("stranger", "region")
	wantError(t, err, transfer.ErrDenied, `"region"`)
	_, err = open("panic", "region")
	wantError(t, err, nil, "panicked")
	_, err = open("reader", "other")
	wantError(t, err, transfer.ErrNotFound)

	writer, err := open("writer", "region")
	testbed.Must(t, err)
	wantError(t, outcome(t, writer.Read(t.Context(), whole(local))), transfer.ErrDenied)
	succeeds(t, writer.Write(t.Context(), whole(local)))
	reader, err := open("reader", "region")
	testbed.Must(t, err)
	sink := b.region(3, 1<<16)
	wantError(t, outcome(t, reader.Write(t.Context(), whole(sink))), transfer.ErrDenied)
	succeeds(t, reader.Read(t.Context(), whole(sink)))
	same(t, "what was read", sink.Bytes(), testbed.Payload(2, 1<<16))
}

func TestRightsByCertificate(t *testing.T) {
	var s setup
	s.client.Conn.TLS, s.server.Conn.TLS = testbed.MutualTLS(t, testenv.Addr().String())
	b := newBed(t, s)
	b.publish("region", b.memory(1, 100), transfer.RegionConfig{Allow: func(p transfer.Peer) conn.Access {
		return map[string]conn.Access{"client": conn.RemoteRead}[p.TLS.PeerCertificates[0].Subject.CommonName]
	}})
	remote, local := b.open("region"), b.region(2, 100)
	wantError(t, outcome(t, remote.Write(t.Context(), whole(local))), transfer.ErrDenied)
	succeeds(t, remote.Read(t.Context(), whole(local)))
}

func TestPrepare(t *testing.T) {
	var b *bed
	var calls atomic.Int32
	waiting, released := make(chan struct{}), make(chan struct{})
	ready := make(chan *transfer.Server, 1)
	b = newBed(t, setup{server: transfer.ServerConfig{Prepare: func(ctx context.Context, _ transfer.Peer, name string) (err error) {
		calls.Add(1)
		switch name {
		case "slow":
			close(waiting)
			<-ctx.Done()
			close(released)
		case "lazy":
			_, err = (<-ready).Publish(name, make([]byte, 1<<20), transfer.RegionConfig{Access: conn.RemoteRead})
		case "secret":
			err = fmt.Errorf("no: %w", transfer.ErrDenied)
		default:
			err = errors.New("line one\n\x1b[2J" + strings.Repeat("x", 9999))
		}
		return err
	}}})
	ready <- b.server
	ctx, cancel := context.WithCancel(t.Context())
	result := make(chan error)
	go func() {
		_, err := b.client.Open(ctx, "slow")
		result <- err
	}()
	testbed.Receive(t, waiting)
	b.useAll(b.open("lazy"))
	cancel()
	wantError(t, testbed.Receive(t, result), context.Canceled)
	testbed.Receive(t, released)
	_, err := b.client.Open(t.Context(), "secret")
	wantError(t, err, transfer.ErrDenied)
	_, err = b.client.Open(t.Context(), "broken")
	wantError(t, err, nil, `line one\n\x1b[2J`)
	if calls.Load() != 4 {
		t.Errorf("Prepare ran %d times for 4 Opens", calls.Load())
	}
}

func TestNotices(t *testing.T) {
	bothWays(t, func(t *testing.T, cfg transfer.RegionConfig) {
		const size = 1 << 20
		memory, notices := make(chan []byte, 1), make(chan string, 9)
		b := newBed(t, setup{client: transfer.ClientConfig{Credential: []byte("me")}, server: transfer.ServerConfig{OnNotice: func(p transfer.Peer, notice []byte) {
			if len(notice) > 0 && !bytes.Equal(<-memory, testbed.Payload(2, size)) {
				t.Error("the notice came before the bytes")
			}
			notices <- string(p.Credential) + ":" + string(notice)
		}}})
		mem, batch := b.memory(1, size), whole(b.region(2, size))
		remote := b.share(mem, cfg)
		memory <- mem
		batch.Notice = []byte("written")
		succeeds(t, remote.Write(t.Context(), batch))
		succeeds(t, remote.Read(t.Context(), transfer.Batch{}))
		succeeds(t, remote.Read(t.Context(), transfer.Batch{Notice: []byte{}}))
		if len(notices) != 2 || <-notices != "me:written" || <-notices != "me:" {
			t.Error("the notices were not delivered, once each, before their batches completed")
		}
	})
}

func TestNoticeThatNobodyTakes(t *testing.T) {
	b := newBed(t, setup{})
	wantError(t, outcome(t, b.share(nil, transfer.RegionConfig{}).Write(t.Context(), transfer.Batch{Notice: []byte("x")})), errors.ErrUnsupported, "OnNotice")
}

func TestWithdrawalUnderLoad(t *testing.T) {
	bothWays(t, func(t *testing.T, cfg transfer.RegionConfig) {
		const size = 1 << 20
		b := newBed(t, setup{})
		mem, local := b.memory(1, size), b.region(2, size)
		p := b.publish("region", mem, cfg)
		remote := b.open("region")
		b.useAll(remote)
		var all []*transfer.Transfer
		for range 200 {
			all = append(all, remote.Write(t.Context(), whole(local)))
		}
		testbed.Must(t, p.Withdraw(testbed.Context(t)))
		clear(mem)
		for _, each := range all {
			err := outcome(t, each)
			if err != nil {
				wantError(t, err, transfer.ErrWithdrawn)
			}
		}
		same(t, "the withdrawn memory", mem, make([]byte, size))
		n := testbed.Usage(t, b.serverSide).Regions
		if n != 0 && !cfg.Unpinned {
			t.Errorf("%d regions are still registered", n)
		}
		_, err := b.client.Open(t.Context(), "region")
		wantError(t, err, transfer.ErrNotFound)

		// The name is free, and the old Remote does not reach its new owner.
		next := b.memory(3, size)
		again := b.share(next, cfg)
		wantError(t, outcome(t, remote.Write(t.Context(), whole(local))), transfer.ErrWithdrawn)
		roundTrip(b, again, next, local)
	})
}

func TestAddressesOfOtherServers(t *testing.T) {
	b := newBed(t, setup{links: 1})
	dial := func(addrs ...string) (*transfer.Client, error) {
		return transfer.Dial(testbed.Context(t), b.clientSide, addrs, transfer.ClientConfig{})
	}
	other := b.listen(1, transfer.ServerConfig{}).Addrs()[0].String()
	c, err := dial(b.addrs[0], other)
	if err == nil {
		// One of the two took over a second to answer.
		defer c.Close()
		testbed.Until(t, "the slow address is refused", func() bool {
			err = errors.Join(c.Links()[0].Err, c.Links()[1].Err)
			return errors.Is(err, transfer.ErrDifferentServer)
		})
	}
	wantError(t, err, transfer.ErrDifferentServer)

	_, err = dial(testbed.Listen(t, b.serverSide, conn.Config{}).Addr().String())
	wantError(t, err, conn.ErrProtocol, "not a transfer server")
	_, err = conn.Dial(testbed.Context(t), b.clientSide, b.addrs[0], conn.Config{})
	wantError(t, err, nil, "this is a transfer server")
	picky := b.listen(1, transfer.ServerConfig{Conn: conn.Config{OnRequest: func(r *conn.Request) { _ = r.Reject("go away") }}})
	_, err = dial(picky.Addrs()[0].String())
	wantError(t, err, nil, "go away")
}

func TestDialWithALinkDown(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	b := newBed(t, setup{links: 1})
	vacant := testbed.VacantAddr(t, b.serverSide)
	c, err := transfer.Dial(testbed.Context(t), b.clientSide, []string{vacant, b.addrs[0]}, transfer.ClientConfig{Sources: []string{"", testenv.Addr().String()}})
	testbed.Must(t, err)
	defer c.Close()
	links := c.Links()
	if links[0].Err == nil || links[0].Addr != vacant || links[1].Device == "" {
		t.Errorf("the links are %+v", links)
	}
}

func TestMappedFile(t *testing.T) {
	b := newBed(t, setup{})
	_, mem := b.mappedFile(1<<20, unix.PROT_READ)
	local := b.register(b.memory(1, len(mem)), conn.RemoteWrite)
	succeeds(t, b.share(mem, transfer.RegionConfig{Access: conn.RemoteRead, SharedKey: true}).Read(t.Context(), whole(local)))
	same(t, "the copy", local.Bytes(), mem)
	copied := b.totals().BytesCopied
	if copied != 0 {
		t.Errorf("%d bytes travelled as messages", copied)
	}
}

func TestClosing(t *testing.T) {
	for name, closeIt := range map[string]func(*bed){
		"client":  func(b *bed) { _ = b.client.Close() },
		"reactor": func(b *bed) { _ = b.clientSide.Close() },
		"drain":   func(b *bed) { _ = b.clientSide.Drain(testbed.Context(b.t)) },
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, setup{})
			remote, local := b.share(b.memory(1, 1<<20), transfer.RegionConfig{}), b.region(2, 1<<20)
			var all []*transfer.Transfer
			for range 100 {
				all = append(all, remote.Write(t.Context(), whole(local)))
			}
			closeIt(b)
			testbed.Receive(t, b.client.Done())
			for _, each := range append(all, remote.Read(t.Context(), whole(local))) {
				if !isClosed(each.Done()) {
					t.Fatal("a transfer has outlived its client")
				}
				err := each.Wait()
				if err != nil {
					wantError(t, err, net.ErrClosed)
				}
			}
			_, err := b.client.Open(t.Context(), "region")
			wantError(t, err, net.ErrClosed)
			testbed.Idle(t, b.serverSide)
		})
	}
}

func TestServerEndsWithItsReactor(t *testing.T) {
	b := newBed(t, setup{})
	p := b.publish("region", b.memory(1, 1<<20), transfer.RegionConfig{})
	b.useAll(b.open("region"))
	testbed.Must(t, b.serverSide.Close())
	testbed.Receive(t, b.server.Done())
	if !isClosed(p.Done()) {
		t.Error("a region has outlived its server")
	}
	_, err := b.server.Publish("late", nil, transfer.RegionConfig{Access: readWrite})
	wantError(t, err, conn.ErrClosed)
	_, err = transfer.Dial(t.Context(), b.serverSide, b.addrs, transfer.ClientConfig{})
	wantError(t, err, reactor.ErrClosed)
}

func TestLongBatchLetsAShortOnePass(t *testing.T) {
	b := newBed(t, setup{})
	remote := b.share(b.memory(1, 1<<20), transfer.RegionConfig{})
	// The same MiB, read into every part of a region that is too large to finish soon.
	long := transfer.Batch{Local: b.register(b.blank(testbed.Scale(8192, 64)<<20), conn.RemoteWrite)}
	for at := 0; at < len(long.Local.Bytes()); at += 1 << 20 {
		long.Ranges = append(long.Ranges, transfer.Range{Local: at, Length: 1 << 20})
	}
	short := whole(b.region(2, 100))
	ctx, cancel := context.WithCancel(t.Context())
	first := remote.Read(ctx, long)
	succeeds(t, remote.Read(t.Context(), short))
	cancel()
	wantError(t, outcome(t, first), context.Canceled)
	landed, total := first.Progress()
	if landed == 0 || total != int64(len(long.Local.Bytes())) {
		t.Errorf("the progress is %d of %d", landed, total)
	}
}
