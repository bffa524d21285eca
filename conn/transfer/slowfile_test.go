//go:build linux && !rdmavm

package transfer_test

import (
	"errors"
	"sync"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
)

// slowFile is a mapped file of zeros whose pages do not arrive until release.
type slowFile struct {
	mem     []byte
	faults  int
	release func()
}

func newSlowFile(b *bed, size int) *slowFile {
	const api, enable, register, missingPages = 0xaa, 0xc018aa3f, 0xc020aa00, 1
	faults, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, unix.O_CLOEXEC|unix.O_NONBLOCK, 0, 0)
	if errors.Is(errno, unix.EPERM) || errors.Is(errno, unix.ENOSYS) {
		b.t.Skip("holding back a file's pages takes userfaultfd, and so root or vm.unprivileged_userfaultfd")
	}
	file, err := unix.MemfdCreate("slow", unix.MFD_CLOEXEC)
	testbed.Must(b.t, err)
	defer unix.Close(file)
	testbed.Must(b.t, unix.Ftruncate(file, int64(size)))
	f := &slowFile{mem: b.mapping(file, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED), faults: int(faults)}
	f.release = sync.OnceFunc(func() { _ = unix.Close(f.faults) })
	control := func(request uintptr, arguments [4]uint64) {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, faults, request, uintptr(unsafe.Pointer(&arguments)))
		if errno != 0 {
			b.t.Fatal(errno)
		}
	}
	control(enable, [4]uint64{api})
	control(register, [4]uint64{uint64(uintptr(unsafe.Pointer(&f.mem[0]))), uint64(size), missingPages})
	return f
}

func (f *slowFile) awaitFaults(t *testing.T, count int) {
	const eventSize = 32
	testbed.Until(t, "pages are waited for", func() bool {
		n, _ := unix.Read(f.faults, make([]byte, eventSize))
		count -= max(0, n) / eventSize
		return count <= 0
	})
}

func TestSlowLocalFileHoldsUpNoOtherBatch(t *testing.T) {
	bothWays(t, func(t *testing.T, cfg transfer.RegionConfig) {
		const size = 1 << 20
		b := newBed(t, setup{})
		slow := newSlowFile(b, size)
		defer slow.release()
		target := b.memory(1, size)
		b.publish("target", target, cfg)
		write := b.open("target").Write(t.Context(), whole(b.register(slow.mem, 0)))
		slow.awaitFaults(t, 1)

		mem := b.memory(2, size)
		roundTrip(b, b.share(mem, cfg), mem, b.region(3, size))
		b.client.BreakLink(0)
		slow.release()
		succeeds(t, write)
		same(t, "what was written", target, make([]byte, size))
	})
}

func TestSlowFileHoldsUpNoOtherClient(t *testing.T) {
	bothWays(t, func(t *testing.T, cfg transfer.RegionConfig) {
		const size, readers = 1 << 20, 8
		b := newBed(t, setup{links: 1})
		slow := newSlowFile(b, readers*size)
		defer slow.release()
		b.publish("slow", slow.mem, cfg)
		local := b.region(1, readers*size)
		var waiting []*transfer.Transfer
		for i := range readers {
			remote, err := b.dial(transfer.ClientConfig{}).Open(testbed.Context(t), "slow")
			testbed.Must(t, err)
			waiting = append(waiting, remote.Read(t.Context(), transfer.Batch{Local: local, Ranges: []transfer.Range{{Local: i * size, Remote: i * size, Length: size}}}))
		}
		slow.awaitFaults(t, readers)

		mem := b.memory(2, size)
		roundTrip(b, b.share(mem, cfg), mem, b.region(3, size))
		slow.release()
		for _, each := range waiting {
			succeeds(t, each)
		}
		same(t, "the file", local.Bytes(), make([]byte, readers*size))
	})
}

func TestBatchesThatWaitForAFileCostOtherEventsNothing(t *testing.T) {
	const size, batches = 4 << 10, 4000
	// A link that leaves the work to a better one would not look at its batches at all.
	b := newBed(t, setup{links: 1})
	slow := newSlowFile(b, batches*size)
	defer slow.release()
	target := b.memory(1, batches*size)
	b.publish("target", target, transfer.RegionConfig{})
	remote, local := b.open("target"), b.register(slow.mem, 0)
	var waiting []*transfer.Transfer
	for i := range batches {
		waiting = append(waiting, remote.Write(t.Context(), transfer.Batch{Local: local, Ranges: []transfer.Range{{Local: i * size, Remote: i * size, Length: size}}}))
	}
	slow.awaitFaults(t, 1)
	testbed.Until(t, "every batch waits with its cause", func() bool { return b.client.Considered() == 0 })

	mem := b.memory(2, 1<<20)
	roundTrip(b, b.share(mem, transfer.RegionConfig{}), mem, b.region(3, len(mem)))
	b.client.BreakLink(0)
	slow.release()
	for _, each := range waiting {
		succeeds(t, each)
	}
	same(t, "what was written", target, make([]byte, batches*size))
}
