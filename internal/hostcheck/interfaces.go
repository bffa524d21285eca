package hostcheck

import (
	"fmt"
	"net"
	"net/netip"
)

// InterfaceFor returns the network interface that has addr, or else one in whose
// subnet addr lies.
func InterfaceFor(addr netip.Addr) (found net.Interface, ok bool) {
	addr = addr.Unmap().WithZone("")
	// What cannot be listed is not found.
	interfaces, _ := net.Interfaces()
	for _, ifc := range interfaces {
		addrs, _ := ifc.Addrs()
		for _, entry := range addrs {
			prefix, _ := netip.ParsePrefix(entry.String())
			switch {
			case addr.IsValid() && prefix.Addr() == addr:
				return ifc, true
			case prefix.Contains(addr) && found.Flags&net.FlagRunning == 0:
				found, ok = ifc, true
			}
		}
	}
	return found, ok
}

// DownInterface reports that the interface for addr cannot carry traffic.
func DownInterface(addr netip.Addr) (f Finding, down bool) {
	ifc, ok := InterfaceFor(addr)
	switch {
	case !ok || ifc.Flags&net.FlagRunning != 0:
		return f, false
	case ifc.Flags&net.FlagUp == 0:
		return Finding{TopicInterface, fmt.Sprintf("%s, the interface for %v, is down", ifc.Name, addr), "run `ip link set " + ifc.Name + " up`"}, true
	default:
		return Finding{TopicInterface, fmt.Sprintf("%s, the interface for %v, has no carrier", ifc.Name, addr), "check its cable, and that the port at the other end is up"}, true
	}
}
