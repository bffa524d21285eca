package sock

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/internal/raceorder"
)

// Envelope is the reusable argument of a datagram call.
type Envelope struct {
	header  unix.Msghdr
	iovec   unix.Iovec
	name    [unix.SizeofSockaddrInet6]byte
	control struct {
		unix.Cmsghdr
		data [24]byte
	}
}

// Far is the other end of a datagram. IPv4 addresses are mapped.
type Far struct {
	IP    [16]byte
	Scope uint32
	Port  uint16
}

// AddrPort returns the address in its usual form.
func (f Far) AddrPort() netip.AddrPort { return netip.AddrPortFrom(Scoped(f.IP, f.Scope), f.Port) }

func (e *Envelope) call(trap uintptr, fd FD, b []byte, nameSize, controlSize int) (int, unix.Errno) {
	e.iovec.Base = unsafe.SliceData(b)
	e.iovec.SetLen(len(b))
	e.header = unix.Msghdr{Name: &e.name[0], Namelen: uint32(nameSize), Iov: &e.iovec, Iovlen: 1, Control: (*byte)(unsafe.Pointer(&e.control))}
	e.header.SetControllen(controlSize)
	raceorder.Mark()
	n, _, errno := unix.RawSyscall(trap, uintptr(fd), uintptr(unsafe.Pointer(&e.header)), 0)
	return result(n, errno)
}

// Receive takes one datagram. Its destination is valid after [FD.WantDestination].
func (e *Envelope) Receive(fd FD, b []byte) (n int, from Far, to netip.Addr, errno unix.Errno) {
	n, errno = e.call(unix.SYS_RECVMSG, fd, b, len(e.name), int(unsafe.Sizeof(e.control)))
	if errno != 0 {
		return 0, from, to, errno
	}
	from.Port = binary.BigEndian.Uint16(e.name[2:])
	if binary.NativeEndian.Uint16(e.name[:]) == unix.AF_INET {
		from.IP = netip.AddrFrom4([4]byte(e.name[4:])).As16()
	} else {
		from.IP, from.Scope = [16]byte(e.name[8:]), binary.NativeEndian.Uint32(e.name[24:])
	}
	switch {
	case e.header.Controllen == 0:
	case e.control.Level == unix.IPPROTO_IP:
		to = netip.AddrFrom4([4]byte(e.control.data[8:]))
	default:
		to = netip.AddrFrom16([16]byte(e.control.data[:])).Unmap()
	}
	return n, from, to, 0
}

// Send sends one datagram from a socket of either family. A valid src chooses
// the source address on a wildcard socket.
func (e *Envelope) Send(fd FD, b []byte, src netip.Addr, to Far) unix.Errno {
	clear(e.name[:])
	clear(e.control.data[:])
	binary.BigEndian.PutUint16(e.name[2:], to.Port)
	infoSize := unix.SizeofInet6Pktinfo
	if netip.AddrFrom16(to.IP).Is4In6() {
		binary.NativeEndian.PutUint16(e.name[:], unix.AF_INET)
		copy(e.name[4:], to.IP[12:])
		e.control.Level, e.control.Type, infoSize = unix.IPPROTO_IP, unix.IP_PKTINFO, unix.SizeofInet4Pktinfo
		ip := src.As16()
		copy(e.control.data[4:], ip[12:])
	} else {
		binary.NativeEndian.PutUint16(e.name[:], unix.AF_INET6)
		copy(e.name[8:], to.IP[:])
		binary.NativeEndian.PutUint32(e.name[24:], to.Scope)
		e.control.Level, e.control.Type = unix.IPPROTO_IPV6, unix.IPV6_PKTINFO
		*(*[16]byte)(e.control.data[:]) = src.As16()
	}
	e.control.SetLen(unix.CmsgLen(infoSize))
	controlSize := 0
	if src.IsValid() {
		controlSize = unix.CmsgSpace(infoSize)
	}
	_, errno := e.call(unix.SYS_SENDMSG, fd, b, len(e.name), controlSize)
	return errno
}

// WantDestination has a socket bound to local report where datagrams were sent.
func (fd FD) WantDestination(local netip.Addr) error {
	if local.Is4() {
		return fd.Set(unix.IPPROTO_IP, unix.IP_PKTINFO, 1)
	}
	return fd.Set(unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1)
}

// Drops counts the datagrams that the kernel had no room for.
func (fd FD) Drops() uint64 {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	// A failure leaves the count at zero.
	_, _, _ = unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return uint64(info[unix.SK_MEMINFO_DROPS])
}

// MulticastFrom has the socket send to groups on local's interface alone.
func (fd FD) MulticastFrom(local netip.Addr) error {
	if local.Is4() {
		return os.NewSyscallError("setsockopt", unix.SetsockoptInet4Addr(int(fd), unix.IPPROTO_IP, unix.IP_MULTICAST_IF, local.As4()))
	}
	index, err := interfaceOf(local)
	if err != nil {
		return err
	}
	return fd.Set(unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_IF, index)
}

// Join makes a socket that hears the group on local's interface alone.
func Join(group netip.AddrPort, local netip.Addr) (FD, error) {
	fd, err := Open(unix.SOCK_DGRAM, local)
	if err != nil {
		return None, err
	}
	if local.Is4() {
		request := unix.IPMreq{Multiaddr: group.Addr().As4(), Interface: local.As4()}
		err = errors.Join(fd.Set(unix.IPPROTO_IP, unix.IP_MULTICAST_ALL, 0),
			unix.SetsockoptIPMreq(int(fd), unix.IPPROTO_IP, unix.IP_ADD_MEMBERSHIP, &request))
	} else {
		err = fd.join6(group.Addr(), local)
	}
	if err != nil {
		return fd.Unless(fmt.Errorf("join %v at %v: %w", group.Addr(), local, err))
	}
	return fd.Unless(errors.Join(fd.Set(unix.SOL_SOCKET, unix.SO_REUSEADDR, 1), fd.Bind(group)))
}

func (fd FD) join6(group, local netip.Addr) error {
	index, err := interfaceOf(local)
	if err != nil {
		return err
	}
	request := unix.IPv6Mreq{Multiaddr: group.As16(), Interface: uint32(index)}
	return errors.Join(fd.Set(unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, index),
		unix.SetsockoptIPv6Mreq(int(fd), unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP, &request))
}

func interfaceOf(local netip.Addr) (int, error) {
	scope, scopeErr := Scope(local)
	if scope != 0 || scopeErr != nil {
		return int(scope), scopeErr
	}
	links, err := net.Interfaces()
	for _, link := range links {
		addrs, _ := link.Addrs()
		if slices.ContainsFunc(addrs, func(a net.Addr) bool {
			prefix, _ := netip.ParsePrefix(a.String())
			return prefix.Addr() == local
		}) {
			return link.Index, nil
		}
	}
	return 0, errors.Join(fmt.Errorf("no interface has %v: %w", local, unix.EADDRNOTAVAIL), err)
}
