// Package address reads the addresses that people type.
package address

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// ErrMalformed is wrapped by every error of parsing.
var ErrMalformed = errors.New("malformed address")

var loopback4 = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// Target is a host and port. IP is valid if the host is numeric, and the host
// is empty for a wildcard.
type Target struct {
	Host string
	IP   netip.Addr
	Port uint16
}

func (t Target) String() string { return net.JoinHostPort(t.Host, strconv.Itoa(int(t.Port))) }

// Parse reads HOST:PORT, ignoring surrounding space and the case of a name.
func Parse(text string) (Target, error) {
	malformed := func(why string) (Target, error) {
		return Target{}, fmt.Errorf("%w %q: %s; write HOST:PORT, as in 10.0.0.5:7471 or [::1]:7471", ErrMalformed, text, why)
	}
	if strings.Contains(text, "://") {
		return malformed("it is a URL")
	}
	host, portText, err := net.SplitHostPort(strings.TrimSpace(text))
	addrErr, ok := errors.AsType[*net.AddrError](err)
	if ok {
		return malformed(addrErr.Err)
	}
	// Go's own resolver only reads /etc/services, once.
	port, err := (&net.Resolver{PreferGo: true}).LookupPort(context.Background(), "tcp", portText)
	if err != nil || strings.Trim(portText, "+-") == "" {
		return malformed("the port is not a number from 0 to 65535, nor the name of a service")
	}
	ip, parseErr := netip.ParseAddr(host)
	if parseErr == nil {
		ip = ip.Unmap()
		return Target{ip.String(), ip, uint16(port)}, nil
	}
	host = strings.ToLower(host)
	if host != "" && strings.Trim(host, "0123456789.") == "" || strings.Contains(host, ":") {
		return malformed("the host is not a valid IP address")
	}
	if strings.Trim(host, "abcdefghijklmnopqrstuvwxyz0123456789.-_") != "" {
		return malformed("the host has a character that no name can have")
	}
	return Target{Host: host, Port: uint16(port)}, nil
}

// ParseRemote is Parse for something to reach. As in package net, no host or an
// unspecified one means this machine.
func ParseRemote(text string) (Target, error) {
	t, err := Parse(text)
	if err != nil {
		return t, err
	}
	if t.Port == 0 {
		return t, fmt.Errorf("%w %q: port 0 cannot be reached; use the port that the listener reports", ErrMalformed, text)
	}
	if t.Host == "" || t.IP.IsUnspecified() {
		if t.IP.Is6() {
			t.IP = netip.IPv6Loopback()
		} else {
			t.IP = loopback4
		}
		t.Host = t.IP.String()
	}
	return t, nil
}

const maxRemotes = 1024

// ParseRemotes is ParseRemote for a list with commas. It also returns the list's
// clean form. As in package net, [::] stands for both loopback addresses, so that a
// listener's own address can be dialled where IPv6 is switched off.
func ParseRemotes(text string) (all []Target, clean string, err error) {
	n := strings.Count(text, ",") + 1
	if n > maxRemotes {
		return nil, "", fmt.Errorf("%w: the list has %d addresses, and the limit is %d", ErrMalformed, n, maxRemotes)
	}
	var names []string
	for part := range strings.SplitSeq(text, ",") {
		t, err := ParseRemote(part)
		if err != nil {
			return nil, "", err
		}
		all, names = append(all, t), append(names, t.String())
		typed, _ := Parse(part)
		if typed.IP == netip.IPv6Unspecified() {
			all, names[len(names)-1] = append(all, Target{loopback4.String(), loopback4, t.Port}), typed.String()
		}
	}
	return all, strings.Join(names, ","), nil
}

// Lookup returns a host name's addresses in the family "ip", "ip4" or "ip6", IPv4
// unmapped. It blocks.
func Lookup(ctx context.Context, resolver *net.Resolver, family, host string) ([]netip.Addr, error) {
	addrs, err := resolver.LookupNetIP(ctx, family, host)
	var zoned []net.IPAddr
	for i := range addrs {
		addrs[i] = addrs[i].Unmap()
		if addrs[i].Is4() || !addrs[i].IsLinkLocalUnicast() {
			continue
		}
		if zoned == nil {
			// Only this call keeps the zone that a hosts file gives.
			zoned, _ = resolver.LookupIPAddr(ctx, host)
		}
		at := slices.IndexFunc(zoned, func(z net.IPAddr) bool { return z.IP.Equal(addrs[i].AsSlice()) })
		if at >= 0 {
			addrs[i] = addrs[i].WithZone(zoned[at].Zone)
		}
	}
	return addrs, err
}

// Source is where to send from: an address, an interface, or nothing.
type Source struct {
	IP        netip.Addr
	Interface string
}

// ParseSource reads an IP address, with or without brackets, or an interface name.
func ParseSource(text string) Source {
	text = strings.TrimSpace(text)
	ip, err := netip.ParseAddr(strings.Trim(text, "[]"))
	if err == nil {
		return Source{IP: ip.Unmap()}
	}
	return Source{Interface: text}
}

// For returns the address to use towards dst, which is the zero Addr for an
// empty source. With an interface it asks the kernel, and so may block.
func (s Source) For(dst netip.Addr) (netip.Addr, error) {
	if s.Interface == "" {
		if s.IP.IsValid() && s.IP.Is4() != dst.Is4() {
			return s.IP, fmt.Errorf("source %v and destination %v are of different IP versions", s.IP, dst)
		}
		return s.IP, nil
	}
	iface, err := net.InterfaceByName(s.Interface)
	if err != nil {
		return s.IP, fmt.Errorf("source %q is neither an IP address nor an interface: %w", s.Interface, err)
	}
	addrs, err := iface.Addrs()
	if err != nil {
		return s.IP, err
	}
	var own []netip.Prefix
	for _, addr := range addrs {
		prefix, err := netip.ParsePrefix(addr.String())
		ip := prefix.Addr()
		if err == nil && ip.Is4() == dst.Is4() && ip.IsLinkLocalUnicast() == dst.IsLinkLocalUnicast() {
			own = append(own, prefix)
		}
	}
	if len(own) == 0 {
		return s.IP, fmt.Errorf("interface %s has no address that can reach %v", s.Interface, dst)
	}
	ip := nearest(own, dst)
	if ip.Is6() && ip.IsLinkLocalUnicast() {
		ip = ip.WithZone(iface.Name)
	}
	return ip, nil
}

// nearest picks the address in dst's own subnet, or else the one that the routing
// table would, or else the first.
func nearest(own []netip.Prefix, dst netip.Addr) netip.Addr {
	var best netip.Prefix
	for _, p := range own {
		if p.Contains(dst.WithZone("")) && p.Bits() > best.Bits() {
			best = p
		}
	}
	if best.IsValid() {
		return best.Addr()
	}
	// Connecting a UDP socket sends nothing.
	const discardPort = 9
	probe, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(dst, discardPort)))
	if err == nil {
		defer probe.Close()
		routed := probe.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
		if slices.ContainsFunc(own, func(p netip.Prefix) bool { return p.Addr() == routed }) {
			return routed
		}
	}
	return own[0].Addr()
}

// InUse adds the remedy to the EADDRINUSE of a bind to port.
func InUse(port uint16, err error) error {
	if port == 0 {
		return fmt.Errorf("%w; no ephemeral port is free, so name a port or widen net.ipv4.ip_local_port_range", err)
	}
	return fmt.Errorf("%w; stop its other user, or pick another port or port 0", err)
}
