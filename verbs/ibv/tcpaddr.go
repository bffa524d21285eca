//go:build ibverbs && cgo && linux

package ibv

import (
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

// tcpAddr is where siw binds a listening socket.
type tcpAddr struct {
	netip.AddrPort
	// netdev is the one interface that a wildcard serves.
	netdev string
	// family and sockaddr are kept so that a check allocates nothing.
	family   int
	sockaddr unix.Sockaddr
}

func newTCPAddr(at netip.AddrPort, netdev string) tcpAddr {
	ip, port := at.Addr(), int(at.Port())
	if ip.Is4() {
		return tcpAddr{at, netdev, unix.AF_INET, &unix.SockaddrInet4{Addr: ip.As4(), Port: port}}
	}
	// Without its interface the address cannot be bound, whatever the scope.
	scope, _ := zoneIndex(ip.Zone())
	return tcpAddr{at, netdev, unix.AF_INET6, &unix.SockaddrInet6{Addr: ip.As16(), Port: port, ZoneId: scope}}
}

// setOptions gives a socket those of siw's own. With SO_REUSEADDR it clashes with a
// listener, and not with the connections that one has left behind.
func (a tcpAddr) setOptions(fd int) error {
	err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	if err == nil && a.Addr().Is6() {
		err = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 1)
	}
	if err == nil && a.netdev != "" {
		err = unix.BindToDevice(fd, a.netdev)
	}
	return os.NewSyscallError("setsockopt", err)
}

// tryBind fails with EADDRINUSE while a socket listens at a. It sends nothing, and
// keeps nobody from listening.
func (a tcpAddr) tryBind() error {
	fd, err := unix.Socket(a.family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	optionsErr := a.setOptions(fd)
	if optionsErr != nil {
		return optionsErr
	}
	return unix.Bind(fd, a.sockaddr)
}
