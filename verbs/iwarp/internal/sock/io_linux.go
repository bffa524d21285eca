package sock

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/internal/raceorder"
)

// Vector is the reusable argument of a scattering or gathering call.
type Vector struct {
	iovecs []unix.Iovec
	header unix.Msghdr
}

// MaxPieces is the most pieces that one call takes.
const MaxPieces = 1024

func (v *Vector) call(trap uintptr, fd FD, pieces [][]byte, flags int) (int, unix.Errno) {
	v.iovecs = v.iovecs[:0]
	for _, piece := range pieces {
		iovec := unix.Iovec{Base: unsafe.SliceData(piece)}
		iovec.SetLen(len(piece))
		v.iovecs = append(v.iovecs, iovec)
	}
	v.header.Iov = unsafe.SliceData(v.iovecs)
	v.header.SetIovlen(len(v.iovecs))
	raceorder.Mark()
	n, _, errno := unix.RawSyscall(trap, uintptr(fd), uintptr(unsafe.Pointer(&v.header)), uintptr(flags))
	clear(v.iovecs)
	return result(n, errno)
}

// call goes through the scheduler, as package net does. That keeps the runtime's monitor
// thread awake, and the kernel then tends to run both ends of a local exchange on one core.
func (fd FD) call(trap uintptr, b []byte, flags int) (int, unix.Errno) {
	raceorder.Mark()
	n, _, errno := unix.Syscall6(trap, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(b))), uintptr(len(b)), uintptr(flags), 0, 0)
	return result(n, errno)
}

func result(n uintptr, errno unix.Errno) (int, unix.Errno) {
	raceorder.Mark()
	switch errno {
	case 0:
		return int(n), 0
	case unix.EINTR:
		return 0, unix.EAGAIN
	default:
		return 0, errno
	}
}

// Read receives into b. Zero bytes without an error is the end of a stream.
func (fd FD) Read(b []byte) (int, unix.Errno) { return fd.call(unix.SYS_RECVFROM, b, 0) }

// Write sends as much of b as the socket takes.
func (fd FD) Write(b []byte) (int, unix.Errno) {
	return fd.call(unix.SYS_SENDTO, b, unix.MSG_NOSIGNAL)
}

// Read is [FD.Read] into several pieces.
func (v *Vector) Read(fd FD, pieces [][]byte) (int, unix.Errno) {
	if len(pieces) == 1 {
		return fd.Read(pieces[0])
	}
	return v.call(unix.SYS_RECVMSG, fd, pieces, 0)
}

// Write is [FD.Write] from several pieces. If sealed, later bytes do not join
// their TCP segment.
func (v *Vector) Write(fd FD, pieces [][]byte, sealed bool) (int, unix.Errno) {
	flags := unix.MSG_NOSIGNAL
	if sealed {
		flags |= unix.MSG_EOR
	}
	if len(pieces) == 1 {
		return fd.call(unix.SYS_SENDTO, pieces[0], flags)
	}
	return v.call(unix.SYS_SENDMSG, fd, pieces, flags)
}

// Discard is [FD.Read] on a TCP socket for up to limit bytes that nobody wants.
func (fd FD) Discard(limit int) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd), 0, uintptr(limit), unix.MSG_TRUNC, 0, 0)
	return result(n, errno)
}
