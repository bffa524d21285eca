//go:build rdmavm && ibverbs

package ibv_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs"
)

func TestLockedMemoryLimitIsNamed(t *testing.T) {
	const child = "RDMAREACTOR_TEST_LIMITED"
	if os.Getenv(child) == "" {
		cmd := exec.Command("setpriv", "--bounding-set=-ipc_lock", "prlimit", "--memlock=1048576", os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), child+"=1")
		output, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("%v: %s", err, output)
		}
		return
	}
	n := newNode(t)
	_, pd := n.domain()
	_, err := n.register(pd, make([]byte, 2<<20), verbs.LocalWrite)
	if !errors.Is(err, verbs.ErrLockedMemory) || !strings.Contains(err.Error(), "1024 KiB") {
		t.Fatalf("registering past the limit: %v", err)
	}
	_, err = n.register(pd, make([]byte, 64<<10), verbs.LocalWrite)
	if err != nil {
		t.Fatalf("registering within the limit: %v", err)
	}
}

func TestAReadOnlyMappingIsASourceButNoSink(t *testing.T) {
	const text = "from a mapped file"
	path := filepath.Join(t.TempDir(), "source")
	writeErr := os.WriteFile(path, []byte(text), 0o400)
	if writeErr != nil {
		t.Fatal(writeErr)
	}
	file, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	mem, err := unix.Mmap(int(file.Fd()), 0, len(text), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(mem) })
	n := newNode(t)
	client, server := pair(n, n)
	_, registerErr := n.register(server.pd, mem, verbs.LocalWrite)
	if !errors.Is(registerErr, unix.EFAULT) {
		t.Fatalf("registering it for writing: %v", registerErr)
	}
	mr, err := n.register(server.pd, mem, verbs.RemoteRead)
	if err != nil {
		t.Fatal(err)
	}
	sink := client.mem[:len(text)]
	client.send(verbs.SendRequest{
		Op: verbs.OpRead, Key: mr.RemoteKey(), RemoteAddr: mr.Addr(), Segments: []verbs.Segment{{Bytes: sink, Key: client.key}},
	})
	client.completion()
	if string(sink) != text {
		t.Fatalf("read %q", sink)
	}
}

func TestABatchTakesOneCgoCallAndNoAllocation(t *testing.T) {
	// The counts are the whole process's, so it takes many rounds to outweigh other goroutines.
	const batch, rounds = 64, 200
	n := newNode(t)
	client, server := pair(n, n)
	sends, receives := make([]verbs.SendRequest, batch), make([]verbs.ReceiveRequest, batch)
	for i := range batch {
		sends[i] = inline("ping")
		receives[i].Segments = []verbs.Segment{{Bytes: server.mem[i*64:][:64], Key: server.key}}
	}
	sends[batch-1].Flags |= verbs.Signalled
	completions, calls := make([]verbs.Completion, batch), int64(0)
	counted := func(count int, err error) int {
		calls++
		if err != nil {
			panic(err)
		}
		return count
	}
	round := func() {
		counted(server.qp.PostReceive(receives))
		counted(0, server.cq.Arm(verbs.ArmAny))
		counted(client.qp.PostSend(sends))
		for got := 0; got < batch+1; {
			got += counted(server.cq.Poll(completions)) + counted(client.cq.Poll(completions))
		}
	}
	n.do(func() error {
		round()
		calls = 0
		before := runtime.NumCgoCall()
		allocations := testing.AllocsPerRun(rounds, round)
		made := runtime.NumCgoCall() - before
		// Like the allocations, the extra calls of a round are rounded down.
		if made < calls || (made-calls)/rounds > 0 {
			t.Errorf("%d calls of the provider made %d cgo calls", calls, made)
		}
		if allocations != 0 && !testenv.Race {
			t.Errorf("%v allocations for each batch", allocations)
		}
		return nil
	})
}

// The peer ends the connection while we post, which siw answers by both
// refusing a request and flushing it, or by doing neither.
func TestEverySendOnAFailingQPEndsExactlyOnce(t *testing.T) {
	n, peer := newNode(t), newNode(t)
	for range 10 {
		client, server := pair(n, peer)
		sink, err := peer.register(server.pd, make([]byte, 8), verbs.LocalWrite|verbs.RemoteWrite)
		if err != nil {
			t.Fatal(err)
		}
		write := inline("x")
		write.Op, write.Key, write.RemoteAddr, write.Flags = verbs.OpWrite, sink.RemoteKey(), sink.Addr(), write.Flags|verbs.Signalled
		var taken, ended uint64
		poll := func() {
			var batch [16]verbs.Completion
			got, _ := client.cq.Poll(batch[:])
			for _, c := range batch[:got] {
				ended++
				if c.ID >= taken {
					t.Errorf("request %d was refused, and completed too", c.ID)
				}
			}
		}
		n.do(func() error {
			for i := range 200 {
				if i == 20 {
					peer.loop.Post(func() { _ = server.id.Disconnect() })
				}
				write.ID = taken
				count, _ := client.qp.PostSend([]verbs.SendRequest{write})
				taken += uint64(count)
				poll()
			}
			return nil
		})
		n.next(client.id, verbs.EventDisconnected)
		n.do(client.id.Disconnect)
		n.until("every taken request to end", func() bool {
			poll()
			return ended >= taken
		})
	}
}

func TestOneBatchCanBindAWindowTwice(t *testing.T) {
	n := newNode(t)
	client, server := pair(n, n)
	window, err := tryResult(n, server.pd.AllocWindow)
	if testenv.OnSIW() && errors.Is(err, errors.ErrUnsupported) {
		return
	}
	mr, registerErr := n.register(server.pd, []byte("lent"), verbs.LocalWrite|verbs.BindWindows)
	failure := errors.Join(err, registerErr)
	if failure != nil {
		t.Fatal(failure)
	}
	n.own(window.Close)
	first, second := window.Key()^1, window.Key()^2
	binding := &verbs.Binding{Window: window, Region: mr, Length: 4, Access: verbs.RemoteRead}
	get(n, func() (int, error) {
		return server.qp.PostSend([]verbs.SendRequest{
			{Op: verbs.OpBind, Key: first, Bind: binding},
			{Op: verbs.OpInvalidate, Key: first},
			{Op: verbs.OpBind, Key: second, Bind: binding, Flags: verbs.Signalled},
		})
	})
	server.completion()
	sink := client.mem[:4]
	client.send(verbs.SendRequest{Op: verbs.OpRead, Key: second, RemoteAddr: mr.Addr(), Segments: []verbs.Segment{{Bytes: sink, Key: client.key}}})
	client.completion()
	if string(sink) != "lent" {
		t.Fatalf("read %q", sink)
	}
}
