//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"syscall"
	"unsafe"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// sockaddr is a struct sockaddr_in or sockaddr_in6.
type sockaddr struct {
	_     [0]uint64
	bytes [syscall.SizeofSockaddrInet6]byte
}

func encodeSockaddr(ap netip.AddrPort) (*C.struct_sockaddr, error) {
	addr, sa := ap.Addr().Unmap(), new(sockaddr)
	b := sa.bytes[:]
	binary.BigEndian.PutUint16(b[2:], ap.Port())
	switch {
	case addr.Is4():
		binary.NativeEndian.PutUint16(b, syscall.AF_INET)
		copy(b[4:], addr.AsSlice())
	case addr.Is6():
		scope, err := zoneIndex(addr.Zone())
		if err != nil {
			return nil, err
		}
		binary.NativeEndian.PutUint16(b, syscall.AF_INET6)
		copy(b[8:], addr.AsSlice())
		binary.NativeEndian.PutUint32(b[24:], scope)
	default:
		return nil, fmt.Errorf("no IP address given: %w", syscall.EINVAL)
	}
	return (*C.struct_sockaddr)(unsafe.Pointer(sa)), nil
}

func zoneIndex(zone string) (uint32, error) {
	index, parseErr := strconv.ParseUint(zone, 10, 32)
	if zone == "" || parseErr == nil {
		return uint32(index), nil
	}
	ifc, err := net.InterfaceByName(zone)
	if err != nil {
		return 0, fmt.Errorf("no interface for the zone %q: %w", zone, syscall.ENODEV)
	}
	return uint32(ifc.Index), nil
}

func decodeSockaddr(c *C.struct_sockaddr) netip.AddrPort {
	b := (*sockaddr)(unsafe.Pointer(c)).bytes[:]
	port := binary.BigEndian.Uint16(b[2:])
	switch binary.NativeEndian.Uint16(b) {
	case syscall.AF_INET:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(b[4:])), port)
	case syscall.AF_INET6:
		addr := netip.AddrFrom16([16]byte(b[8:])).Unmap()
		scope := int(binary.NativeEndian.Uint32(b[24:]))
		if scope != 0 && addr.IsLinkLocalUnicast() {
			zone := strconv.Itoa(scope)
			ifc, err := net.InterfaceByIndex(scope)
			if err == nil {
				zone = ifc.Name
			}
			addr = addr.WithZone(zone)
		}
		return netip.AddrPortFrom(addr, port)
	}
	return netip.AddrPort{}
}

// thisMachine turns a loopback or unspecified destination into an address that
// a device serves. The kernel would pick a device and then find no route on it.
func thisMachine(dst netip.Addr, infos []verbs.DeviceInfo) (netip.Addr, error) {
	var served []netip.Addr
	for _, info := range infos {
		for _, port := range info.Ports {
			if port.Active && info.Unusable == "" {
				served = append(served, port.Addrs...)
			}
		}
	}
	for _, suits := range []func(netip.Addr) bool{
		func(a netip.Addr) bool { return a == dst },
		func(a netip.Addr) bool { return a.Is4() == dst.Is4() && !a.IsLinkLocalUnicast() },
		// A listener on the IPv6 loopback address serves both families.
		netip.Addr.Is4,
	} {
		i := slices.IndexFunc(served, suits)
		if i >= 0 {
			return served[i], nil
		}
	}
	return dst, fmt.Errorf("cannot reach %v: RDMA devices have no loopback, "+
		"and no active one has an address to use in its place: %w", dst, syscall.EADDRNOTAVAIL)
}

// fromThisMachine reports whether a request is local. Outside iWARP the dialler
// writes its IP address itself, so the GID that we would answer must agree.
func (id *cmID) fromThisMachine() bool {
	if !staysOnThisMachine(id.path) {
		return false
	}
	gids := C.rr_gids(id.c)
	return id.device.iwarp() || gids.dgid == gids.sgid || isLocal(netip.AddrFrom16(gids.dgid).Unmap()) ||
		id.device.info.Transport == verbs.InfiniBand && id.device.hasGID(gids.dgid)
}

func staysOnThisMachine(p verbs.Path) bool {
	return p.Remote.Addr() == p.Local.Addr() || isLocal(p.Remote.Addr())
}

func isLocal(addr netip.Addr) bool {
	addrs, _ := net.InterfaceAddrs()
	return slices.ContainsFunc(addrs, func(a net.Addr) bool {
		network, ok := a.(*net.IPNet)
		return ok && network.IP.Equal(addr.AsSlice())
	})
}

func (d *device) hasGID(value [16]byte) bool {
	return slices.ContainsFunc(queryGIDs(d.context, d.ports.gidRoom), func(g gid) bool { return g.value == value })
}
