package shm

import (
	"context"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A socket's name is always under our own prefix, so that no peer can send us to
// another program's.
const socketPrefix = "@rdmareactor-shm-"

const seals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL

var errDeclined = errors.New("the peer has no room for more rings")

// meeting is what two processes have arranged: a mapping, and a socket between them.
type meeting struct {
	file []byte
	bell bell
}

func (m meeting) close() {
	// Neither can fail on what we own.
	_ = unix.Munmap(m.file)
	_ = unix.Close(int(m.bell))
}

func (o *offer) address() *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: socketPrefix + hex.EncodeToString(o.name())}
}

// host listens for the peer. Serve must be called, on a worker.
func host(o *offer, users []int) (serve func(context.Context) (meeting, error), err error) {
	ln, err := net.ListenUnix("unix", o.address())
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context) (meeting, error) {
		defer ln.Close()
		defer context.AfterFunc(ctx, func() { _ = ln.Close() })()
		stranger := errors.New("the peer did not come; it may be in another network namespace")
		for {
			c, err := ln.AcceptUnix()
			if err != nil {
				return meeting{}, stranger
			}
			// Anyone can see the name, so a wrong visitor does not end the offer.
			if stranger = checkUser(c, users); stranger == nil {
				return converse(ctx, c, func() ([]byte, error) { return giveFile(c, o) })
			}
			_ = c.Close()
		}
	}, nil
}

// visit goes to the peer's socket.
func visit(ctx context.Context, o *offer, users []int) (meeting, error) {
	c, err := net.DialUnix("unix", nil, o.address())
	if err != nil {
		return meeting{}, err
	}
	return converse(ctx, c, func() ([]byte, error) {
		if err := checkUser(c, users); err != nil {
			return nil, err
		}
		return takeFile(c, o)
	})
}

// decline connects and says nothing. A Unix socket connects or fails at once.
func decline(o *offer) {
	if c, err := net.DialUnix("unix", nil, o.address()); err == nil {
		_ = c.Close()
	}
}

// converse closes c, and keeps its socket if the file was mapped.
func converse(ctx context.Context, c *net.UnixConn, exchange func() ([]byte, error)) (m meeting, err error) {
	defer c.Close()
	defer context.AfterFunc(ctx, func() { _ = c.Close() })()
	if m.file, err = exchange(); err != nil {
		return m, err
	}
	err = control(c, func(fd int) error {
		fd, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		m.bell = bell(fd)
		return err
	})
	if err != nil {
		_ = unix.Munmap(m.file)
	}
	return m, err
}

func control(c *net.UnixConn, use func(fd int) error) error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	var failure error
	err = raw.Control(func(fd uintptr) { failure = use(int(fd)) })
	return errors.Join(err, failure)
}

func giveFile(c *net.UnixConn, o *offer) ([]byte, error) {
	var token [secretSize]byte
	switch _, err := io.ReadFull(c, token[:]); {
	case errors.Is(err, io.EOF):
		return nil, errDeclined
	case err != nil:
		return nil, err
	case subtle.ConstantTimeCompare(token[:], o.token()) != 1:
		return nil, errors.New("the visitor has the wrong token")
	}
	fd, err := unix.MemfdCreate("rdmareactor", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("create shared memory: %w", err)
	}
	defer unix.Close(fd)
	if err = unix.Ftruncate(fd, fileSize); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	}
	if err == nil {
		_, _, err = c.WriteMsgUnix([]byte{0}, unix.UnixRights(fd), nil)
	}
	if err != nil {
		return nil, fmt.Errorf("pass shared memory: %w", err)
	}
	return mapFile(fd)
}

func takeFile(c *net.UnixConn, o *offer) ([]byte, error) {
	if _, err := c.Write(o.token()); err != nil {
		return nil, err
	}
	oob := make([]byte, unix.CmsgSpace(4))
	_, n, _, _, err := c.ReadMsgUnix(make([]byte, 1), oob)
	if err != nil {
		return nil, err
	}
	var fds []int
	if messages, _ := unix.ParseSocketControlMessage(oob[:n]); len(messages) > 0 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	for _, fd := range fds {
		defer unix.Close(fd)
	}
	if len(fds) != 1 {
		return nil, errors.New("the peer passed no shared memory")
	}
	return mapFile(fds[0])
}

// mapFile takes only a file that the peer cannot make fault under us.
func mapFile(fd int) ([]byte, error) {
	var (
		stat unix.Stat_t
		fs   unix.Statfs_t
	)
	sealed, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if errors.Join(err, unix.Fstat(fd, &stat), unix.Fstatfs(fd, &fs)) != nil ||
		sealed&seals != seals || stat.Size != fileSize || fs.Type != unix.TMPFS_MAGIC {
		return nil, errors.New("the shared memory is not a sealed file of the right size")
	}
	return unix.Mmap(fd, 0, fileSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
}

// bell is the socket by which two ends wake each other. An eventfd would not do,
// because a peer that shares one can make our writes to it block.
type bell int

// call never sleeps, so the scheduler need not hear of it.
func (b bell) call(trap uintptr, bytes []byte) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(trap, uintptr(b), uintptr(unsafe.Pointer(&bytes[0])), uintptr(len(bytes)), unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
	return int(n), errno
}

// ring cannot fail in a way that matters: the peer has a byte waiting, or has gone.
func (b bell) ring() { _, _ = b.call(unix.SYS_SENDTO, []byte{0}) }

// drain reports what the peer has done.
func (b bell) drain() (rung, hungUp bool) {
	var bytes [64]byte
	n, errno := b.call(unix.SYS_RECVFROM, bytes[:])
	return n > 0, n <= 0 && errno != unix.EAGAIN && errno != unix.EINTR
}

// hangUp says that we write no more to our ring.
func (b bell) hangUp() { _ = unix.Shutdown(int(b), unix.SHUT_WR) }
