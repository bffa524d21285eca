package ring

import (
	"crypto/rand"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// A socket's name is always under our own prefix, so that no peer can send us to
	// another program's.
	socketPrefix = "@rdmareactor-shm-"
	// No call on such a socket waits: it succeeds or fails at once.
	socketType = unix.SOCK_SEQPACKET | unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC
)

// The first byte of a packet. An eventfd would not do for the wake-ups, because a peer
// that shares one can make our writes to it block.
const (
	packetWake = iota
	packetDoorbells
	packetPair

	pairPacketSize = 1 + secretSize + 4
)

var errPacket = errors.New("the peer sent a packet that makes no sense")

func (n socketName) address() *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: socketPrefix + hex.EncodeToString(n[:])}
}

// listeningSocket is where the peers of our offers come.
type listeningSocket struct {
	name  socketName
	fd    int
	watch verbs.Watch
}

func (h *Hub) listen() error {
	s := new(listeningSocket)
	_, _ = rand.Read(s.name[:])
	var err error
	s.fd, err = unix.Socket(unix.AF_UNIX, socketType, 0)
	if err != nil {
		return fmt.Errorf("open a Unix socket: %w", err)
	}
	err = errors.Join(unix.Bind(s.fd, s.name.address()), unix.Listen(s.fd, maxOffers))
	if err == nil {
		s.watch, err = h.loop.Watch(s.fd, verbs.Readable, h.acceptChannel)
	}
	if err != nil {
		_ = unix.Close(s.fd)
		return fmt.Errorf("listen on a Unix socket: %w", err)
	}
	h.socket = s
	return nil
}

func (h *Hub) stopListening() {
	h.socket.watch.Stop()
	_ = unix.Close(h.socket.fd)
	h.socket = nil
}

func (h *Hub) acceptChannel(verbs.Readiness) {
	fd, _, err := unix.Accept4(h.socket.fd, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
	if errors.Is(err, unix.EAGAIN) {
		return
	}
	if err != nil {
		// The socket would stay readable, and keep the loop busy.
		h.stopListening()
		return
	}
	// Anyone can see the name, so a stranger does not end the offers.
	c, err := h.newChannel(fd)
	if err != nil {
		h.loop.Logger().Debug("a process was refused shared memory", "error", err)
		return
	}
	h.accepted[c] = struct{}{}
	h.closeUnused()
}

// newChannel closes the socket if it fails.
func (h *Hub) newChannel(fd int) (*channel, error) {
	c := &channel{hub: h, fd: fd}
	err := checkUser(fd, h.users)
	if err == nil && len(h.accepted)+len(h.dialled) >= maxChannels {
		err = ErrBusy
	}
	if err == nil {
		c.watch, err = h.loop.Watch(fd, verbs.Readable, c.receive)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return c, nil
}

func (h *Hub) dial(name socketName) (*channel, error) {
	fd, err := unix.Socket(unix.AF_UNIX, socketType, 0)
	if err != nil {
		return nil, fmt.Errorf("open a Unix socket: %w", err)
	}
	err = unix.Connect(fd, name.address())
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("reach the peer's socket, which may be in another network namespace: %w", err)
	}
	c, err := h.newChannel(fd)
	if err != nil {
		return nil, err
	}
	c.name, h.dialled[name] = &name, c
	file, err := c.sendFile([]byte{packetDoorbells}, "doorbells", doorbellFileSize)
	if err != nil {
		c.close()
		return nil, err
	}
	c.useDoorbells(file, 1)
	return c, nil
}

func (c *channel) closeSocket() {
	c.watch.Stop()
	_ = unix.Close(c.fd)
}

// sendFile makes a file of shared memory, maps it and passes it to the peer.
func (c *channel) sendFile(packet []byte, name string, size int) ([]byte, error) {
	fd, file, err := createFile(name, size)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	err = unix.Sendmsg(c.fd, packet, unix.UnixRights(fd), nil, unix.MSG_NOSIGNAL)
	if err == nil {
		return file, nil
	}
	unmap(file)
	if errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET) {
		c.close()
	}
	return nil, fmt.Errorf("pass shared memory: %w", err)
}

func (c *channel) sendPair(secret token, user User) (*Pair, error) {
	packet := append([]byte{packetPair}, secret[:]...)
	file, err := c.sendFile(binary.BigEndian.AppendUint32(packet, c.nextSlot()), "rings", pairFileSize)
	if err != nil {
		if c.count == 0 {
			c.close()
		}
		return nil, err
	}
	return newPair(c, file, false, user), nil
}

// sendWake cannot fail in a way that matters: the peer has a packet waiting, or has gone.
// The call never sleeps, so the scheduler need not hear of it.
func (c *channel) sendWake() {
	packet := byte(packetWake)
	_, _, _ = unix.RawSyscall6(unix.SYS_SENDTO, uintptr(c.fd), uintptr(unsafe.Pointer(&packet)), 1, unix.MSG_NOSIGNAL, 0, 0)
}

// receive answers a doorbell that has been rung, and leaves its packet to the next call. Reading
// the packet wakes a sender that waits in the runtime's poller, which costs nothing once the
// answer has done so. The next call makes up for it, so packets never pile up, and a peer
// cannot hide its end by ringing.
func (c *channel) receive(verbs.Readiness) {
	switch {
	case c.packetUnread:
		c.packetUnread = false
		c.receivePacket()
	case len(c.hub.offers) == 0 && c.rung():
		c.packetUnread = true
		c.answerWake()
		return
	}
	if !c.closed {
		c.receivePackets()
	}
}

// receivePackets takes all the rings that are waiting, because among thousands of busy sockets
// this one's turn is rare.
func (c *channel) receivePackets() {
	if !c.receivePacket() {
		return
	}
	left := maxOffers
	c.hub.loop.InBatches(func() bool {
		left--
		return !c.closed && c.receivePacket() && left > 0
	}, nil)
}

// receivePacket reports whether there was one, and more are likely.
func (c *channel) receivePacket() (more bool) {
	var (
		packet  [pairPacketSize]byte
		control rights
		fds     []int32
		size    uintptr
		errno   unix.Errno
	)
	if c.ours == nil || len(c.hub.offers) > 0 {
		size, fds, errno = control.receive(c.fd, packet[:])
	} else {
		// This is quicker, and the kernel closes any file that comes unasked.
		size, _, errno = unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(c.fd), uintptr(unsafe.Pointer(&packet)), pairPacketSize, 0, 0, 0)
	}
	if errno == unix.EAGAIN || errno == unix.EINTR {
		return false
	}
	if errno != 0 || size == 0 || c.handle(packet[:size], fds) != nil {
		c.close()
		c.hub.closeUnused()
	}
	for _, fd := range fds {
		_ = unix.Close(int(fd))
	}
	return !c.closed && len(c.hub.offers) > 0
}

// rights is room for the files that come with a packet.
type rights struct {
	header unix.Cmsghdr
	fds    [2]int32
}

func (r *rights) receive(socket int, packet []byte) (size uintptr, fds []int32, errno unix.Errno) {
	vector := unix.Iovec{Base: &packet[0]}
	vector.SetLen(len(packet))
	message := unix.Msghdr{Iov: &vector, Iovlen: 1, Control: (*byte)(unsafe.Pointer(r))}
	message.SetControllen(int(unsafe.Sizeof(*r)))
	size, _, errno = unix.RawSyscall(unix.SYS_RECVMSG, uintptr(socket), uintptr(unsafe.Pointer(&message)), unix.MSG_CMSG_CLOEXEC)
	if errno == 0 && message.Controllen > 0 && r.header.Type == unix.SCM_RIGHTS {
		fds = r.fds[:(int(r.header.Len)-unix.SizeofCmsghdr)/4]
	}
	return size, fds, errno
}

func (c *channel) handle(packet []byte, fds []int32) error {
	switch {
	case packet[0] == packetWake && c.ours != nil:
		c.answerWake()
		return nil
	case c.name != nil:
		return errPacket
	case packet[0] == packetDoorbells && c.ours == nil && len(fds) == 1:
		file, err := mapFile(int(fds[0]), doorbellFileSize)
		if err == nil {
			c.useDoorbells(file, 0)
		}
		return err
	case packet[0] != packetPair || len(packet) != pairPacketSize || c.ours == nil:
		return errPacket
	}
	c.hub.wake(c)
	// The offer may have ended, or we may be out of descriptors. The peer soon gives up.
	offer := c.hub.offers[token(packet[1:])]
	if offer == nil || len(fds) != 1 {
		return nil
	}
	file, err := mapFile(int(fds[0]), pairFileSize)
	if err == nil {
		c.attach(offer, file, binary.BigEndian.Uint32(packet[1+secretSize:]))
	}
	return err
}

func (c *channel) answerWake() {
	// A goroutine that waits for the only connection may read this socket itself.
	if c.count == 1 && !c.hub.loop.Spinning() {
		c.watch.Favour()
	}
	c.hub.wake(c)
}
