//go:build ibverbs && cgo && linux

package ibv

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// siw binds a TCP socket to the port of each id, but the kernel chooses that port
// without asking TCP. On a busy machine a listen or a dial would then fail by chance.

// portForSIW returns a port that TCP has free in the family of addr. It returns 0, which
// leaves the choice to the kernel, if siw cannot serve the id or TCP has no port.
func (id *cmID) portForSIW(addr netip.Addr) uint16 {
	if id.service != verbs.Reliable || !id.stack.usesSIW() {
		return 0
	}
	wildcard := newTCPAddr(netip.AddrPortFrom(wildcardOf(addr), 0), "")
	fd, err := unix.Socket(wildcard.family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0
	}
	defer unix.Close(fd)
	if unix.Bind(fd, wildcard.sockaddr) != nil {
		return 0
	}
	bound, _ := unix.Getsockname(fd)
	switch bound := bound.(type) {
	case *unix.SockaddrInet4:
		return uint16(bound.Port)
	case *unix.SockaddrInet6:
		return uint16(bound.Port)
	}
	return 0
}

func (s *stack) usesSIW() bool {
	for _, d := range s.devices {
		if d.siw && !d.lost && d.info.Unusable == "" {
			return true
		}
	}
	return false
}

func wildcardOf(addr netip.Addr) netip.Addr {
	if addr.Unmap().Is4() {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

// siwPortTries bounds the search for a port that the connection manager has free too.
const siwPortTries = 8

// withPortForSIW reports whether bind has succeeded with addr and a port that TCP has free.
// If not, the caller leaves the port to the kernel, and so learns of any other error.
func (id *cmID) withPortForSIW(addr netip.Addr, bind func(netip.AddrPort) error) bool {
	for range siwPortTries {
		port := id.portForSIW(addr)
		if port == 0 {
			return false
		}
		if bind(netip.AddrPortFrom(addr, port)) == nil {
			return true
		}
	}
	return false
}
