//go:build ibverbs && cgo && linux

package ibv

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// routing is what a datagram's header says.
type routing struct {
	src, dst netip.Addr
	class    uint8
	routable bool // RoCE v2
}

// parseRouting reads an IPv6 or InfiniBand header, or the IPv4 one that RoCE v2
// puts after 20 undefined bytes (InfiniBand specification, annex A17.4.5.2).
func parseRouting(h [verbs.DatagramHeaderSize]byte, roce bool) routing {
	const plainIPv4 = 0x45
	v4 := h[20:]
	if roce && (h[0]>>4 != 6 || v4[0] == plainIPv4 && checksumHolds(v4)) {
		return routing{netip.AddrFrom4([4]byte(v4[12:])), netip.AddrFrom4([4]byte(v4[16:])), v4[1], true}
	}
	return routing{
		netip.AddrFrom16([16]byte(h[8:])).Unmap(), netip.AddrFrom16([16]byte(h[24:])).Unmap(),
		h[0]<<4 | h[1]>>4, roce && h[6] == syscall.IPPROTO_UDP,
	}
}

func checksumHolds(header []byte) bool {
	var sum uint32
	for i := 0; i < len(header); i += 2 {
		sum += uint32(binary.BigEndian.Uint16(header[i:]))
	}
	return sum%0xffff == 0
}

// replyFrom picks the index of the GID that the datagram was sent to or, for a
// group's, of the one nearest to the sender.
func (h routing) replyFrom(gids []gid, port int) (index int, ok bool) {
	best := -1
	for _, g := range gids {
		addr := netip.AddrFrom16(g.value).Unmap()
		if g.port != port || g.routable != h.routable || addr.Is4() != h.src.Is4() {
			continue
		}
		if addr == h.dst {
			return g.index, true
		}
		shared := sharedBits(g.value, h.src.As16())
		if h.dst.IsMulticast() && shared > best {
			index, best = g.index, shared
		}
	}
	return index, best >= 0
}

func sharedBits(a, b [16]byte) int {
	for i := range a {
		if a[i] != b[i] {
			return 8*i + bits.LeadingZeros8(a[i]^b[i])
		}
	}
	return 8 * len(a)
}
