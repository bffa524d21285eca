package iwarp

import (
	"errors"
	"io"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/internal/tcpport"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/mpa"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/sock"
)

// socketRead is how much a socket reads in one turn.
const socketRead = 1024

// socket is a TCP connection that begins with an MPA request, and then carries bare bytes.
type socket struct {
	fd            sock.FD
	local, remote netip.AddrPort
	watch         verbs.Watch
	receiver      tcpport.SocketReceiver
	// greet is set until a dialler has connected.
	greet func(local netip.AddrPort) []byte
}

// DialSocket implements tcpport.SocketStack.
func (s *stack) DialSocket(src netip.Addr, dst netip.AddrPort, greet func(netip.AddrPort) []byte, to tcpport.SocketReceiver) (tcpport.Socket, error) {
	dst = sock.Unmap(dst)
	fd, err := sock.Open(syscall.SOCK_STREAM, dst.Addr())
	if err != nil {
		return nil, err
	}
	if src.IsValid() && !src.IsUnspecified() {
		err = fd.DialFrom(netip.AddrPortFrom(src.Unmap(), 0), dst)
	}
	if err == nil {
		err = fd.Connect(dst)
	}
	if err != nil {
		fd.Close()
		return nil, err
	}
	return s.watchSocket(&socket{fd: fd, remote: dst, receiver: to, greet: greet}, verbs.Writable)
}

// Hijack implements tcpport.Hijacker.
func (id *streamID) Hijack(to tcpport.SocketReceiver) (tcpport.Socket, error) {
	request, err := id.Detach()
	if err != nil {
		return nil, err
	}
	return id.stack.AdoptSocket(request, to)
}

// AdoptSocket implements tcpport.SocketStack.
func (s *stack) AdoptSocket(from verbs.Ticket, to tcpport.SocketReceiver) (tcpport.Socket, error) {
	t, err := redeem(from)
	if err != nil {
		return nil, err
	}
	return s.watchSocket(&socket{fd: t.fd, local: t.local, remote: t.remote, receiver: to}, verbs.Readable)
}

// CheckDirect implements tcpport.SocketStack.
func (s *stack) CheckDirect(src, dst netip.Addr, result func(error)) {
	var err error
	s.host.Offload(verbs.LaneLookup, func() { err = sock.CheckDirect(src, dst) }, func() { result(err) })
}

func (s *stack) watchSocket(k *socket, want verbs.Readiness) (tcpport.Socket, error) {
	var err error
	k.watch, err = s.host.Watch(int(k.fd), want, k.ready)
	if err != nil {
		k.fd.Close()
		return nil, err
	}
	return k, nil
}

func (k *socket) ready(verbs.Readiness) {
	var err error
	switch {
	case k.fd == sock.None:
	case k.greet != nil:
		err = k.sendRequest()
	default:
		err = k.read()
	}
	if err != nil {
		k.Close()
		k.receiver.Ended(err)
	}
}

func (k *socket) sendRequest() (err error) {
	k.local, err = k.fd.Local()
	if err != nil {
		return err
	}
	if k.local == k.remote {
		// As in awaitReply, the socket has connected to itself.
		_ = unix.SetsockoptLinger(int(k.fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
		return syscall.ECONNREFUSED
	}
	request := mpa.Handshake{Revision: 1, PrivateData: k.greet(k.local)}
	err = k.Send(request.Append(nil, mpa.Request))
	switch {
	case errors.Is(err, syscall.EAGAIN):
		// It is still connecting.
		return nil
	case err != nil:
		return err
	}
	k.greet = nil
	return k.watch.Want(verbs.Readable)
}

func (k *socket) read() error {
	b := make([]byte, socketRead)
	n, errno := k.fd.Read(b)
	switch {
	case errno == syscall.EAGAIN:
	case errno != 0:
		return errno
	case n == 0:
		return io.EOF
	default:
		k.receiver.Received(b[:n])
	}
	return nil
}

func (k *socket) Addrs() (local, remote netip.AddrPort) { return k.local, k.remote }

func (k *socket) Send(b []byte) error {
	n, errno := k.fd.Write(b)
	switch {
	case errno != 0:
		return errno
	case n < len(b):
		return syscall.ENOBUFS
	}
	return nil
}

func (k *socket) Detach() verbs.Ticket {
	return &ticket{fd: k.take(), local: k.local, remote: k.remote}
}

func (k *socket) Close() { k.take().Close() }

func (k *socket) take() sock.FD {
	fd := k.fd
	if fd != sock.None {
		k.watch.Stop()
	}
	k.fd = sock.None
	return fd
}
