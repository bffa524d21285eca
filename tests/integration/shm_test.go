//go:build linux

package integration

import (
	"bytes"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

var idleConns = flag.Int("idle", bed.Scale(500, 20), "the number of idle connections")

func connect(t *testing.T, client, server conn.Config) *bed.Pair {
	return bed.ConnectOn(t, bed.Reactor(t, on), bed.Reactor(t, on), client, server)
}

func TestBusyConnectionMovesToSharedMemoryAndBackWhenItRests(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	testenv.CheckLeaks(t)
	p := connect(t, conn.Config{}, conn.Config{OnMessage: bed.Echo})
	before := descriptors(t)
	echoOn(t, p.Client, 5)
	if p.Client.Info().SharedMemory || len(mappings(t)) > 0 {
		t.Fatal("a few messages brought rings")
	}
	share(t, p.Client)
	for _, size := range []int{0, 4082, 4083, 32 << 10, 1 << 20, 5<<20 + 1} {
		message := bed.Payload(1, size)
		bed.Must(t, p.Client.Send(message))
		p.Client.Expect(t, message)
	}
	lent := p.Client.Stats().MessagesLent
	if lent > 0 || !p.Server.Info().SharedMemory {
		t.Errorf("%d messages were lent, and the server has %+v", lent, p.Server.Info())
	}
	awaitMappings(t, 0)
	bed.Until(t, "the descriptors are closed", func() bool { return descriptors(t) <= before && !p.Client.Info().SharedMemory })
	share(t, p.Client)
	p.Finish(t)
	awaitMappings(t, 0)
}

func TestSharedMemoryIsOnUnlessAProviderIsNamed(t *testing.T) {
	named := testenv.Provider()
	for name, c := range map[string]struct {
		cfg  reactor.Config
		want bool
	}{
		"auto":      {reactor.Config{}, true},
		"any":       {reactor.Config{Provider: reactor.Any{}}, true},
		"auto, off": {reactor.Config{SharedMemory: reactor.SharedMemoryOff}, false},
		"named":     {reactor.Config{Provider: named}, false},
		"named, on": {reactor.Config{Provider: named, SharedMemory: reactor.SharedMemoryOn}, true},
	} {
		t.Run(name, func(t *testing.T) {
			if testenv.Paired() && c.cfg.Provider == named {
				t.Skip("a named provider does not pair")
			}
			r, err := reactor.New(c.cfg)
			bed.Must(t, err)
			defer func() { bed.Must(t, r.Shutdown(bed.Context(t))) }()
			e := dial(t, r, bed.Listen(t, r, conn.Config{OnMessage: bed.Echo}).Addr().String(), conn.Config{})
			if c.want {
				share(t, e)
			} else {
				echoOn(t, e, bed.Scale(2000, 200))
				if e.Info().SharedMemory {
					t.Error("the connection uses shared memory")
				}
			}
		})
	}
}

func TestAReadThresholdThatWasSetStillLends(t *testing.T) {
	p := connect(t, conn.Config{ReadThreshold: 100_000}, conn.Config{OnMessage: bed.Echo})
	share(t, p.Client)
	message := bed.Payload(1, 200_000)
	bed.Must(t, p.Client.Send(message))
	p.Client.Expect(t, message)
	lent, can := p.Client.Stats().MessagesLent, p.Client.Info().Capabilities.Windows
	if (lent == 1) != can {
		t.Errorf("%d messages were lent; the device has windows: %v", lent, can)
	}
	p.Finish(t)
}

// The server reads its region when it hears that a Write has filled it, and overwrites
// it when a fenced message says that a Read is over.
func TestOneSidedWorkKeepsItsOrderWithMessages(t *testing.T) {
	const size = 128 << 10
	target := bed.Register(t, make([]byte, size), conn.RemoteRead|conn.RemoteWrite)
	// The race detector cannot see an order that comes from the device.
	stale := make(chan uint64, 1)
	p := connect(t, conn.Config{}, conn.Config{OnMessage: func(c *conn.Conn, m conn.Message) {
		b := m.Bytes()
		switch {
		case len(b) == 8 && !bytes.Equal(b, target.Bytes()[size-8:]) && len(stale) == 0:
			stale <- binary.BigEndian.Uint64(b)
		case len(b) == 1:
			clear(target.Bytes())
		}
		bed.Echo(c, m)
	}})
	remote, err := p.Server.Describe(bed.Context(t), target.All())
	bed.Must(t, err)
	source, sink := bed.Register(t, make([]byte, size), 0), bed.Register(t, make([]byte, size), conn.RemoteWrite)
	share(t, p.Client)
	for round := range uint64(bed.Scale(200, 10)) {
		stamp := binary.BigEndian.AppendUint64(nil, round+1)
		copy(source.Bytes()[size-8:], stamp)
		bed.Must(t, p.Client.Post(conn.Op{Kind: conn.OpWrite, Local: []conn.Slice{source.All()}, Remote: remote}))
		// The second of these is free to take the ring.
		for range 2 {
			bed.Must(t, p.Client.Send(stamp))
		}
		finished := make(chan string, 3)
		done := func(what string) func(error) { return func(err error) { finished <- fmt.Sprint(what, err) } }
		bed.Must(t, p.Client.Post(
			conn.Op{Kind: conn.OpRead, Local: []conn.Slice{sink.All()}, Remote: remote, Done: done("read")},
			conn.Op{Kind: conn.OpSend, Header: []byte("aa")},
			conn.Op{Kind: conn.OpSend, Header: []byte("bb"), Done: done("send")},
			conn.Op{Kind: conn.OpSend, Header: []byte("c"), Fence: true, Done: done("fenced")},
		))
		for _, want := range [][]byte{stamp, stamp, []byte("aa"), []byte("bb"), []byte("c")} {
			p.Client.Expect(t, want)
		}
		for _, want := range []string{"read<nil>", "send<nil>", "fenced<nil>"} {
			got := bed.Receive(t, finished)
			if got != want {
				t.Fatalf("%s finished in the place of %s", got, want)
			}
		}
		if len(stale) > 0 || !bytes.Equal(sink.Bytes(), source.Bytes()) {
			t.Fatalf("in round %d, a message passed a Write or a fenced one a Read", round)
		}
	}
	p.Finish(t)
}

func TestRingsAreLeftWhileDeliveryIsPausedAndCreditsAreSpent(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	p := connect(t, conn.Config{MaxBacklog: 100_000}, conn.Config{OnMessage: bed.Echo, MaxWindow: 2})
	shareBothWays(t, p)
	p.Server.Pause()
	sent := 0
	fill := func() bool {
		before := sent
		for p.Client.Send(bed.Payload(sent, 3000)) == nil {
			sent++
		}
		return sent > before
	}
	// First the ring fills. It then rests, and the credits of the queue pair go too.
	bed.Until(t, "the ring is full", func() bool {
		stalled := p.Server.Stats().BytesReceived > 200_000 && p.Client.Stats().CreditStalls > 0
		return !fill() && stalled
	})
	inRing := p.Server.Stats().MessagesReceived
	bed.Until(t, "the queue pair has taken over", func() bool { return p.Server.Stats().MessagesReceived > inRing && !p.Client.Info().SharedMemory })
	p.Server.Resume()
	for i := range sent {
		p.Client.Expect(t, bed.Payload(i, 3000))
	}
	p.Finish(t)
	awaitMappings(t, 0)
}

func TestMessagesInTheRingAreDeliveredWhenThePeerAborts(t *testing.T) {
	p := connect(t, conn.Config{}, conn.Config{OnMessage: bed.Echo})
	share(t, p.Client)
	p.Client.Pause()
	for i := range 50 {
		bed.Must(t, p.Server.Send(bed.Payload(i, 1000)))
	}
	bed.Must(t, p.Server.Flush(bed.Context(t)))
	p.Server.Abort()
	for i := range 50 {
		p.Client.Expect(t, bed.Payload(i, 1000))
	}
	err := bed.Receive(t, p.Client.Closed)
	if err == nil {
		t.Error("the connection ended cleanly")
	}
	awaitMappings(t, 0)
}

// fillWithGarbage leaves out the byte with which a peer gives up its rings, since that is no
// violation. Solid garbage also silences the doorbell, so the reader finds it only when the
// rings have rested. Otherwise half of the cache lines are zero.
func fillWithGarbage(garbage []byte, random *rand.ChaCha8, solid bool) {
	const cacheLine, leave = 64, 0xff
	_, _ = random.Read(garbage)
	for line := range slices.Chunk(garbage, cacheLine) {
		if line[0] == leave || !solid && random.Uint64()%2 == 0 {
			clear(line)
		}
	}
}

// mapAgain maps the memory of a line of the memory map a second time. A hostile peer can go
// on writing there after an honest one would have let go.
func mapAgain(t *testing.T, line string) (address, size uintptr, unmap func()) {
	t.Helper()
	var start, end uintptr
	_, err := fmt.Sscanf(line, "%x-%x", &start, &end)
	bed.Must(t, err)
	size = end - start
	address, _, errno := unix.Syscall6(unix.SYS_MREMAP, start, 0, size, unix.MREMAP_MAYMOVE, 0, 0)
	if errno != 0 {
		t.Fatal(errno)
	}
	return address, size, func() { _, _, _ = unix.Syscall(unix.SYS_MUNMAP, address, size, 0) }
}

func TestScribblingOnARingCostsOnlyItsConnection(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	client, server := bed.Reactor(t, on), bed.Reactor(t, on)
	memory, err := os.OpenFile("/proc/self/mem", os.O_RDWR, 0)
	bed.Must(t, err)
	defer memory.Close()
	bystander := dial(t, client, bed.Listen(t, server, conn.Config{OnMessage: bed.Echo}).Addr().String(), conn.Config{})
	for seed := range byte(bed.Scale(10, 2)) {
		// The victims' process writes their rings, as a hostile peer could.
		cfg := conn.Config{HeartbeatTimeout: time.Duration(bed.Scale(3, 15)) * time.Second}
		victim := bed.ConnectOn(t, client, server, cfg, conn.Config{OnMessage: bed.Echo})
		share(t, victim.Client)
		awaitMappings(t, 2)
		address, size, unmap := mapAgain(t, mappings(t)[0])
		garbage, random := make([]byte, size), rand.NewChaCha8([32]byte{seed})
		bed.Until(t, "the victim has ended", func() bool {
			fillWithGarbage(garbage, random, seed == 0)
			_, err := memory.WriteAt(garbage, int64(address))
			bed.Must(t, err)
			return victim.Client.Send([]byte("x")) != nil
		})
		unmap()
		failure := errors.Join(bed.Receive(t, victim.Client.Closed), bed.Receive(t, victim.Server.Closed))
		if !errors.Is(failure, conn.ErrProtocol) {
			t.Errorf("the ends got %v", failure)
		}
		awaitMappings(t, 0)
		echoOn(t, bystander, 1)
	}
}

func TestFrozenOrKilledPeerCostsOnlyItsConnection(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	for signal, want := range map[syscall.Signal]error{syscall.SIGSTOP: conn.ErrPeerSilent, syscall.SIGKILL: conn.ErrPeerDisconnected} {
		r, peer := bed.Reactor(t, on), process.New(t, os.Args[0])
		cfg := conn.Config{HeartbeatTimeout: time.Duration(bed.Scale(2, 8)) * time.Second}
		e := dial(t, r, startEchoServer(t, peer, testenv.HostPort(0)), cfg)
		bystander := dial(t, r, bed.Listen(t, r, conn.Config{OnMessage: bed.Echo}).Addr().String(), conn.Config{})
		share(t, e)
		peer.Signal(signal)
		for e.Send(make([]byte, 100_000)) == nil {
			continue
		}
		echoOn(t, bystander, 1)
		// A kernel device may report the death of a process through a failed request.
		err := bed.Receive(t, e.Closed)
		if err == nil || (!errors.Is(err, want) && !testenv.InGuest()) {
			t.Errorf("after %v: got %v", signal, err)
		}
		awaitMappings(t, 0)
		echoOn(t, bystander, 1)
	}
}

func TestIdleConnectionsHoldNoRingAndNoExtraDescriptor(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	cost := func(cfg reactor.Config) (n int) {
		t.Run(fmt.Sprint("setting ", cfg.SharedMemory), func(t *testing.T) {
			r, addr := bed.Reactor(t, cfg), startEchoServer(t, process.New(t, os.Args[0]), testenv.HostPort(0))
			echoOn(t, dial(t, r, addr, conn.Config{}), 1)
			before, answers := descriptors(t), make(chan struct{}, 1)
			for range *idleConns {
				c, err := conn.Dial(t.Context(), r, addr, conn.Config{OnMessage: func(*conn.Conn, conn.Message) { answers <- struct{}{} }})
				bed.Must(t, err)
				bed.Must(t, c.Send([]byte("hello")))
				bed.Receive(t, answers)
			}
			n = descriptors(t) - before
			if len(mappings(t)) > 0 {
				t.Error("idle connections have rings")
			}
		})
		return n
	}
	with, without := cost(on), cost(reactor.Config{SharedMemory: reactor.SharedMemoryOff})
	if with > without {
		t.Errorf("%d idle connections take %d descriptors, and %d without shared memory", *idleConns, with, without)
	}
}

func TestEveryBusyConnectionGetsRingsBehindOneDoorbell(t *testing.T) {
	r, addr := bed.Reactor(t, on), startEchoServer(t, process.New(t, os.Args[0]), testenv.HostPort(0))
	ends := make([]bed.End, bed.Scale(300, 10))
	for i := range ends {
		ends[i] = dial(t, r, addr, conn.Config{})
	}
	before := descriptors(t)
	for _, e := range ends {
		shareForGood(t, e)
	}
	rings, doorbells, added := len(mappings(t)), len(mappingsOf(t, "doorbells")), descriptors(t)-before
	if rings != len(ends) || doorbells != 1 || added > 2 {
		t.Errorf("%d connections have %d pairs of rings, %d doorbells and %d more descriptors", len(ends), rings, doorbells, added)
	}
}

func TestScribblingOnADoorbellHarmsNoOtherPeer(t *testing.T) {
	r, own := bed.Reactor(t, on), bed.Reactor(t, on)
	victim := dial(t, r, startEchoServer(t, process.New(t, os.Args[0]), testenv.HostPort(0)), conn.Config{})
	shareForGood(t, victim)
	var start, end int64
	_, err := fmt.Sscanf(mappingsOf(t, "doorbells")[0], "%x-%x", &start, &end)
	bed.Must(t, err)
	memory, err := os.OpenFile("/proc/self/mem", os.O_RDWR, 0)
	bed.Must(t, err)
	defer memory.Close()
	bystander := dial(t, r, bed.Listen(t, own, conn.Config{OnMessage: bed.Echo}).Addr().String(), conn.Config{})
	share(t, bystander)
	garbage, random := make([]byte, end-start), rand.NewChaCha8([32]byte{})
	for range bed.Scale(100, 10) {
		_, _ = random.Read(garbage)
		_, err = memory.WriteAt(garbage, start)
		bed.Must(t, err)
		bed.Must(t, victim.Send(nil))
		echoOn(t, bystander, 1)
	}
}
