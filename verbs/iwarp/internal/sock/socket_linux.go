package sock

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// FD is a socket's descriptor.
type FD int32

// None stands for no socket.
const None FD = -1

const socketFlags = unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC

// FirstUnsent is the limit of LimitUnsent that a socket starts with, accepted ones too.
const FirstUnsent = 128 << 10

// LimitUnsent bounds the bytes that wait in a TCP socket for their first
// transmission, and so what a small message can find ahead of it. Bytes in
// flight do not count, so a long link stays full.
func (fd FD) LimitUnsent(n int) {
	// Some sandboxes lack this option, and it only shortens delays.
	_ = fd.Set(unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, n)
}

// Unmap gives an IPv4-mapped address its IPv4 form.
func Unmap(a netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(a.Addr().Unmap(), a.Port()) }

// Open makes a socket of the given type for addr's family. The IPv6 wildcard
// serves both families.
func Open(socketType int, addr netip.Addr) (FD, error) {
	family := unix.AF_INET
	if addr.Is6() {
		family = unix.AF_INET6
	}
	n, err := unix.Socket(family, socketType|socketFlags, 0)
	if err != nil {
		return None, os.NewSyscallError("socket", err)
	}
	fd := FD(n)
	if addr == netip.IPv6Unspecified() {
		err = fd.Set(unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0)
	}
	if err == nil && socketType == unix.SOCK_STREAM {
		err = fd.Set(unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
		fd.LimitUnsent(FirstUnsent)
	}
	return fd.Unless(err)
}

// Unless returns the socket if err is nil, and otherwise closes it.
func (fd FD) Unless(err error) (FD, error) {
	if err != nil {
		fd.Close()
		return None, err
	}
	return fd, nil
}

// Close releases the descriptor, if there is one.
func (fd FD) Close() {
	if fd != None {
		_ = unix.Close(int(fd))
	}
}

// Set sets an integer option.
func (fd FD) Set(level, option, value int) error {
	return os.NewSyscallError("setsockopt", unix.SetsockoptInt(int(fd), level, option, value))
}

// SetTOS sets the type of service for whichever families the socket serves.
func (fd FD) SetTOS(tos uint8) error {
	if tos == 0 {
		return nil
	}
	err := fd.Set(unix.IPPROTO_IPV6, unix.IPV6_TCLASS, int(tos))
	if err != nil && !errors.Is(err, unix.ENOPROTOOPT) {
		return err
	}
	return fd.Set(unix.IPPROTO_IP, unix.IP_TOS, int(tos))
}

// Bind takes a local address.
func (fd FD) Bind(addr netip.AddrPort) error {
	sa, err := sockaddr(addr)
	if err == nil {
		err = unix.Bind(int(fd), sa)
	}
	if err != nil {
		return fmt.Errorf("bind %v: %w", addr, err)
	}
	return nil
}

// Connect starts connecting to addr.
func (fd FD) Connect(addr netip.AddrPort) error {
	sa, err := sockaddr(addr)
	if err == nil {
		err = unix.Connect(int(fd), sa)
	}
	if err != nil && !errors.Is(err, unix.EINPROGRESS) {
		return fmt.Errorf("connect to %v: %w", addr, err)
	}
	return nil
}

// Accept takes a connection from a listening socket.
func (fd FD) Accept() (FD, netip.AddrPort, error) {
	n, sa, err := unix.Accept4(int(fd), socketFlags)
	if err != nil {
		return None, netip.AddrPort{}, err
	}
	return FD(n), addrPort(sa), nil
}

// Local returns the socket's own address.
func (fd FD) Local() (netip.AddrPort, error) {
	sa, err := unix.Getsockname(int(fd))
	return addrPort(sa), os.NewSyscallError("getsockname", err)
}

// Delivered reports whether the peer has acknowledged all that was written.
func (fd FD) Delivered() bool {
	n, err := unix.IoctlGetInt(int(fd), unix.SIOCOUTQ)
	return err != nil || n == 0
}

// Source asks the routing table which local address reaches dst. If src is
// valid it must be that one. Nothing is sent.
func Source(src netip.Addr, dst netip.AddrPort) (netip.Addr, error) {
	if !src.IsValid() && dst.Addr().IsLoopback() {
		return Loopback(dst.Addr()), nil
	}
	fd, err := Dial(src, dst)
	if err != nil {
		return netip.Addr{}, err
	}
	defer fd.Close()
	local, err := fd.Local()
	return local.Addr(), err
}

// DialFrom prepares the socket to connect from src. Leaving a port of zero to Connect lets
// dials to different peers share one.
func (fd FD) DialFrom(src, dst netip.AddrPort) error {
	return errors.Join(fd.Set(unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1), fd.Bind(src), fd.LeaveBy(src.Addr(), dst))
}

// LeaveBy ties the socket to the interface that has src, if dst is in that
// address's subnet and the routing table prefers another interface there. Linux
// routes by destination alone, so binding to src is not enough.
func (fd FD) LeaveBy(src netip.Addr, dst netip.AddrPort) error {
	preferred, _ := Source(netip.Addr{}, dst)
	if !preferred.IsValid() || preferred == src || dst.Addr().IsLoopback() {
		return nil
	}
	var ours string
	links, _ := net.Interfaces()
	for _, link := range links {
		addrs, _ := link.Addrs()
		for _, addr := range addrs {
			subnet, _ := netip.ParsePrefix(addr.String())
			switch {
			case subnet.Addr() == dst.Addr():
				// What stays on this machine leaves by no interface.
				return nil
			case subnet.Addr() == src && subnet.Contains(dst.Addr()) && subnet.Contains(preferred) && link.Flags&net.FlagLoopback == 0:
				ours = link.Name
			}
		}
	}
	if ours == "" {
		return nil
	}
	// Before Linux 5.7 this needs a privilege, and without it routing decides.
	err := unix.BindToDevice(int(fd), ours)
	if !errors.Is(err, unix.EPERM) {
		return os.NewSyscallError("bind to "+ours, err)
	}
	return nil
}

// Dial makes a UDP socket that talks to dst alone, from src if that is valid.
func Dial(src netip.Addr, dst netip.AddrPort) (FD, error) {
	fd, err := Open(unix.SOCK_DGRAM, dst.Addr())
	if err == nil && src.IsValid() {
		err = fd.Bind(netip.AddrPortFrom(src, 0))
	}
	if err == nil {
		err = fd.Connect(dst)
	}
	return fd.Unless(err)
}

// Loopback returns the loopback address of addr's family.
func Loopback(addr netip.Addr) netip.Addr {
	if addr.Is4() {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.IPv6Loopback()
}

// Scope returns the index of the interface that addr's zone names, or zero.
func Scope(addr netip.Addr) (uint32, error) {
	if addr.Zone() == "" {
		return 0, nil
	}
	index, parseErr := strconv.ParseUint(addr.Zone(), 10, 32)
	if parseErr == nil {
		return uint32(index), nil
	}
	link, err := net.InterfaceByName(addr.Zone())
	if err != nil {
		return 0, fmt.Errorf("no interface %q: %w", addr.Zone(), unix.ENODEV)
	}
	return uint32(link.Index), nil
}

// Scoped builds an address from its IPv6 form and its scope.
func Scoped(ip [16]byte, scope uint32) netip.Addr {
	addr := netip.AddrFrom16(ip).Unmap()
	if scope != 0 {
		return addr.WithZone(strconv.FormatUint(uint64(scope), 10))
	}
	return addr
}

func sockaddr(a netip.AddrPort) (unix.Sockaddr, error) {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}, nil
	}
	scope, err := Scope(a.Addr())
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port()), ZoneId: scope}, err
}

func addrPort(sa unix.Sockaddr) netip.AddrPort {
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(Scoped(sa.Addr, sa.ZoneId), uint16(sa.Port))
	}
	return netip.AddrPort{}
}
