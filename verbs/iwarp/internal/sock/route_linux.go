package sock

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// ethernetTunnels are the kinds of tunnel that pose as Ethernet.
var ethernetTunnels = []string{"tun", "vxlan", "geneve", "gretap", "ip6gretap", "erspan", "ip6erspan", "macsec", "l2tpeth"}

// CheckDirect gives an error if the route to dst is loopback or a tunnel. For an address of
// this machine it judges the interface that has it. Src may be the zero Addr. It can sleep.
func CheckDirect(src, dst netip.Addr) error {
	if dst.IsLoopback() || dst.IsUnspecified() {
		return fmt.Errorf("%v is a loopback address", dst)
	}
	index, err := routeInterface(src.Unmap(), dst.Unmap())
	if err != nil {
		return fmt.Errorf("find the route to %v: %w", dst, err)
	}
	link, err := askKernel(unix.RTM_GETLINK, unix.IfInfomsg{Index: int32(index)}, nil)
	if err != nil {
		return fmt.Errorf("describe the route to %v: %w", dst, err)
	}
	hardware, attrs := binary.NativeEndian.Uint16(link[2:]), link[unix.SizeofIfInfomsg:]
	name, kind := text(attribute(attrs, unix.IFLA_IFNAME)), text(attribute(attribute(attrs, unix.IFLA_LINKINFO), unix.IFLA_INFO_KIND))
	switch {
	case hardware == unix.ARPHRD_LOOPBACK:
		return fmt.Errorf("the route to %v is the loopback interface", dst)
	case hardware != unix.ARPHRD_ETHER && hardware != unix.ARPHRD_INFINIBAND, slices.Contains(ethernetTunnels, kind):
		return fmt.Errorf("the route to %v is the tunnel %s", dst, name)
	}
	return nil
}

func routeInterface(src, dst netip.Addr) (uint32, error) {
	if dst.Zone() != "" {
		return Scope(dst)
	}
	query := unix.RtMsg{Family: unix.AF_INET6, Dst_len: uint8(dst.BitLen())}
	if dst.Is4() {
		query.Family = unix.AF_INET
	}
	attrs := appendAddress(nil, unix.RTA_DST, dst)
	if src.IsValid() && !src.IsUnspecified() {
		query.Src_len = uint8(src.BitLen())
		attrs = appendAddress(attrs, unix.RTA_SRC, src)
	}
	route, err := askKernel(unix.RTM_GETROUTE, query, attrs)
	if err == nil && route[7] == unix.RTN_LOCAL {
		// Such packets take the loopback interface, but the table's entry names the address's own.
		query.Flags = unix.RTM_F_FIB_MATCH
		route, err = askKernel(unix.RTM_GETROUTE, query, attrs)
	}
	if err != nil {
		return 0, err
	}
	index := attribute(route[unix.SizeofRtMsg:], unix.RTA_OIF)
	if len(index) != 4 {
		return 0, syscall.ENETUNREACH
	}
	return binary.NativeEndian.Uint32(index), nil
}

// askKernel returns the body of the answer to one request on rtnetlink.
func askKernel[T unix.RtMsg | unix.IfInfomsg](kind uint16, query T, attrs []byte) ([]byte, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	netlink := os.NewFile(uintptr(fd), "netlink")
	defer netlink.Close()
	header := unix.NlMsghdr{Len: uint32(unix.SizeofNlMsghdr + binary.Size(query) + len(attrs)), Type: kind, Flags: unix.NLM_F_REQUEST}
	// These fail only for a type without a fixed size.
	request, _ := binary.Append(nil, binary.NativeEndian, header)
	request, _ = binary.Append(request, binary.NativeEndian, query)
	_, err = netlink.Write(append(request, attrs...))
	if err != nil {
		return nil, err
	}
	answer := make([]byte, 32<<10)
	n, err := netlink.Read(answer)
	if err != nil {
		return nil, err
	}
	body := answer[unix.SizeofNlMsghdr:n]
	if binary.NativeEndian.Uint16(answer[4:]) == unix.NLMSG_ERROR {
		return nil, syscall.Errno(-int32(binary.NativeEndian.Uint32(body)))
	}
	return body, nil
}

func appendAddress(b []byte, kind uint16, addr netip.Addr) []byte {
	b = binary.NativeEndian.AppendUint16(b, uint16(unix.SizeofRtAttr+addr.BitLen()/8))
	b = binary.NativeEndian.AppendUint16(b, kind)
	return append(b, addr.AsSlice()...)
}

// attribute returns the value of one in a list, or nil. Package syscall cannot read nested lists.
func attribute(list []byte, kind uint16) []byte {
	for len(list) >= unix.SizeofRtAttr {
		size := int(binary.NativeEndian.Uint16(list))
		if size < unix.SizeofRtAttr || size > len(list) {
			break
		}
		if binary.NativeEndian.Uint16(list[2:])&^unix.NLA_F_NESTED == kind {
			return list[unix.SizeofRtAttr:size]
		}
		list = list[min(len(list), (size+unix.RTA_ALIGNTO-1)&^(unix.RTA_ALIGNTO-1)):]
	}
	return nil
}

func text(value []byte) string { return string(bytes.TrimRight(value, "\x00")) }
