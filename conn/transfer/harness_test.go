//go:build linux

package transfer_test

import (
	"bytes"
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const readWrite = conn.RemoteRead | conn.RemoteWrite

// setup describes a bed. The zero value is two links on the provider under test.
type setup struct {
	links                  int
	serverSide, clientSide reactor.Config
	server                 transfer.ServerConfig
	client                 transfer.ClientConfig
	// proxied puts a proxy in each link.
	proxied bool
	// spread is how many further reactors take the server's connections.
	spread int
}

// bed is a server and a client on reactors of their own.
type bed struct {
	t                      testing.TB
	serverSide, clientSide *reactor.Reactor
	spread                 []*reactor.Reactor
	server                 *transfer.Server
	client                 *transfer.Client
	addrs                  []string
	proxies                []*proxy
	mappings               [][]byte
}

func newBed(t testing.TB, s setup) *bed {
	t.Helper()
	testenv.CheckLeaks(t)
	b := &bed{t: t}
	t.Cleanup(func() {
		for _, mem := range b.mappings {
			testbed.Must(t, unix.Munmap(mem))
		}
	})
	b.serverSide, b.clientSide = testbed.Reactor(t, s.serverSide), testbed.Reactor(t, s.clientSide)
	for range s.spread {
		b.spread = append(b.spread, testbed.Reactor(t, s.serverSide))
	}
	s.server.Conn.Spread = b.spread
	b.server = b.listen(cmp.Or(s.links, 2), s.server)
	for _, addr := range b.server.Addrs() {
		if s.proxied {
			p := newProxy(t, addr.String())
			b.proxies, b.addrs = append(b.proxies, p), append(b.addrs, p.addr())
		} else {
			b.addrs = append(b.addrs, addr.String())
		}
	}
	b.client = b.dial(s.client)
	return b
}

func (b *bed) listen(links int, cfg transfer.ServerConfig) *transfer.Server {
	b.t.Helper()
	return b.listenAt(slices.Repeat([]string{testenv.HostPort(0)}, links), cfg)
}

func (b *bed) listenAt(addrs []string, cfg transfer.ServerConfig) *transfer.Server {
	b.t.Helper()
	s, err := transfer.Listen(b.serverSide, addrs, cfg)
	testbed.Must(b.t, err)
	b.t.Cleanup(func() {
		_ = s.Close()
		testbed.Receive(b.t, s.Done())
	})
	return s
}

// dial is patient unless told otherwise, since the machine may be slow.
func (b *bed) dial(cfg transfer.ClientConfig) *transfer.Client {
	b.t.Helper()
	cfg.OutageTimeout, cfg.Conn.HeartbeatTimeout = cmp.Or(cfg.OutageTimeout, testenv.Patience), cmp.Or(cfg.Conn.HeartbeatTimeout, testenv.Patience)
	c, err := transfer.Dial(testbed.Context(b.t), b.clientSide, b.addrs, cfg)
	testbed.Must(b.t, err)
	b.t.Cleanup(func() {
		_ = c.Close()
		for _, p := range b.proxies {
			p.thaw()
		}
		testbed.Receive(b.t, c.Done())
	})
	allUp(b.t, c)
	return c
}

func allUp(t testing.TB, c *transfer.Client) {
	t.Helper()
	testbed.Until(t, "every link is up", func() bool {
		return !slices.ContainsFunc(c.Links(), func(l transfer.LinkStats) bool { return l.Err != nil })
	})
}

// mapping returns memory outside Go's heap. The race detector cannot see the order that
// a connection gives to the accesses of its two ends, and does not watch such memory.
func (b *bed) mapping(fd, size, protection, flags int) []byte {
	b.t.Helper()
	mem, err := unix.Mmap(fd, 0, size, protection, flags)
	testbed.Must(b.t, err)
	b.mappings = append(b.mappings, mem)
	return mem
}

func (b *bed) blank(size int) []byte {
	return b.mapping(-1, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
}

func (b *bed) memory(seed, size int) []byte {
	mem := b.blank(size)
	copy(mem, testbed.Payload(seed, size))
	return mem
}

func (b *bed) mappedFile(size, protection int) (*os.File, []byte) {
	b.t.Helper()
	f, err := os.Create(filepath.Join(b.t.TempDir(), "mapped"))
	testbed.Must(b.t, err)
	b.t.Cleanup(func() { _ = f.Close() })
	_, err = f.Write(testbed.Payload(9, size))
	testbed.Must(b.t, err)
	return f, b.mapping(int(f.Fd()), size, protection, unix.MAP_SHARED)
}

func (b *bed) register(mem []byte, access conn.Access) *conn.Region {
	b.t.Helper()
	region, err := conn.Register(mem, access)
	testbed.Must(b.t, err)
	b.t.Cleanup(func() { testbed.Must(b.t, region.Release(testbed.Context(b.t))) })
	return region
}

func (b *bed) region(seed, size int) *conn.Region {
	return b.register(b.memory(seed, size), conn.LocalWrite)
}

func (b *bed) publish(name string, mem []byte, cfg transfer.RegionConfig) *transfer.Publication {
	b.t.Helper()
	cfg.Access = cmp.Or(cfg.Access, readWrite)
	p, err := b.server.Publish(name, mem, cfg)
	testbed.Must(b.t, err)
	return p
}

func (b *bed) open(name string) *transfer.Remote {
	b.t.Helper()
	r, err := b.client.Open(testbed.Context(b.t), name)
	testbed.Must(b.t, err)
	return r
}

// share publishes memory and opens it.
func (b *bed) share(mem []byte, cfg transfer.RegionConfig) *transfer.Remote {
	b.t.Helper()
	b.publish("region", mem, cfg)
	return b.open("region")
}

// useAll reads until every link has carried something, and so has the region open.
func (b *bed) useAll(r *transfer.Remote) {
	b.t.Helper()
	sink, before := b.region(0, r.Size()), b.client.Links()
	for i := range before {
		testbed.Until(b.t, "every link is used", func() bool {
			b.client.EndProbation()
			succeeds(b.t, r.Read(b.t.Context(), whole(sink)))
			return b.client.Links()[i].BytesRead > before[i].BytesRead
		})
	}
}

func (b *bed) totals() (sum transfer.LinkStats) {
	for _, l := range b.client.Links() {
		sum.BytesRead, sum.BytesWritten, sum.BytesCopied = sum.BytesRead+l.BytesRead, sum.BytesWritten+l.BytesWritten, sum.BytesCopied+l.BytesCopied
	}
	return sum
}

// impatient is a client that notices a quiet link as soon as it can.
func impatient() transfer.ClientConfig {
	return transfer.ClientConfig{Conn: conn.Config{HeartbeatTimeout: 300 * time.Millisecond}}
}

func whole(local *conn.Region) transfer.Batch {
	return transfer.Batch{Local: local, Ranges: []transfer.Range{{Length: len(local.Bytes())}}}
}

func outcome(t testing.TB, of *transfer.Transfer) error {
	t.Helper()
	testbed.Receive(t, of.Done())
	return of.Wait()
}

func succeeds(t testing.TB, of *transfer.Transfer) {
	t.Helper()
	testbed.Must(t, outcome(t, of))
	landed, total := of.Progress()
	if landed != total {
		t.Fatalf("%d of %d bytes have landed", landed, total)
	}
}

func wantError(t testing.TB, err, cause error, phrases ...string) {
	t.Helper()
	if err == nil || (cause != nil && !errors.Is(err, cause)) {
		t.Fatalf("got %v; want %v", err, cause)
	}
	for _, phrase := range phrases {
		if !strings.Contains(err.Error(), phrase) {
			t.Fatalf("%q does not mention %q", err, phrase)
		}
	}
}

func same(t testing.TB, what string, got, want []byte) {
	t.Helper()
	if bytes.Equal(got, want) {
		return
	}
	for i := range min(len(got), len(want)) {
		if got[i] != want[i] {
			t.Fatalf("%s differs from offset %d on", what, i)
		}
	}
	t.Fatalf("%s has %d bytes, not %d", what, len(got), len(want))
}

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}
