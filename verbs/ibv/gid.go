package ibv

import "net/netip"

// addrOfGID returns the address of a RoCE dialler. It writes the one that it claims into
// its request, and could write any. Our packets go to its GID, which is an IP address too.
func addrOfGID(gid [16]byte, claimed netip.AddrPort) netip.AddrPort {
	addr := netip.AddrFrom16(gid).Unmap()
	if addr == claimed.Addr().WithZone("") {
		return claimed
	}
	return netip.AddrPortFrom(addr, claimed.Port())
}
