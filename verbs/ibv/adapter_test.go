//go:build ibverbs && cgo && linux

package ibv

import (
	"errors"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// These tests cover what only adapters do, with made-up descriptions.

func gidOf(addr string) [16]byte { return netip.MustParseAddr(addr).As16() }

func routingHeader(src, dst string, class, next byte) (h [verbs.DatagramHeaderSize]byte) {
	from, to := gidOf(src), gidOf(dst)
	h[0], h[1], h[6] = 6<<4|class>>4, class<<4, next
	copy(h[8:], from[:])
	copy(h[24:], to[:])
	return h
}

func senderOf(t *testing.T, p ports, flags verbs.CompletionFlags, header [verbs.DatagramHeaderSize]byte) verbs.Peer {
	t.Helper()
	peer, ok := p.sender(verbs.Completion{Flags: flags, Source: source{qp: 7, lid: 9}.pack()}, header, 1)
	if !ok {
		t.Fatalf("no way back to %v", peer.IP)
	}
	return peer
}

func TestCongestionMarksDoNotChangeTheSender(t *testing.T) {
	const udp = 17
	p := ports{transport: verbs.RoCE, gids: []gid{{value: gidOf("2001:db8::1"), port: 1, routable: true}}}
	from := func(class byte) verbs.Peer {
		return senderOf(t, p, verbs.HasRouting, routingHeader("2001:db8::2", "2001:db8::1", class, udp))
	}
	plain := from(0x60)
	if from(0x62) != plain || from(0x63) != plain || decodeRoute(plain.Route).class != 0x60 {
		t.Errorf("one sender is %v, %v and %v", plain, from(0x62), from(0x63))
	}
}

func TestAnInfiniBandSenderIsTheSameInAGroup(t *testing.T) {
	p := ports{transport: verbs.InfiniBand, gids: []gid{{value: gidOf("fe80::a:1"), port: 1}}}
	inGroup := func(src string) verbs.Peer {
		return senderOf(t, p, verbs.HasRouting, routingHeader(src, "ff12::5", 0, 0))
	}
	direct := senderOf(t, p, 0, [verbs.DatagramHeaderSize]byte{})
	if inGroup("fe80::a:2") != direct {
		t.Errorf("one sender is %v and %v", direct, inGroup("fe80::a:2"))
	}
	got := inGroup("fec0::a:2").IP
	if got.As16() != gidOf("fec0::a:2") {
		t.Errorf("a sender in another subnet is %v", got)
	}
	p.sharedLID = true
	if inGroup("fe80::a:2").IP.As16() != gidOf("fe80::a:2") {
		t.Errorf("a sender whose LID may be shared is %v", inGroup("fe80::a:2").IP)
	}
}

func TestARoCEGIDNeedsMoreThanAnInterfaceIndex(t *testing.T) {
	lo, err := net.InterfaceByName("lo")
	if err != nil {
		t.Fatal(err)
	}
	lo.HardwareAddr = net.HardwareAddr{0, 1, 2, 3, 4, 5}
	for addr, want := range map[string]bool{"127.0.0.1": true, "fe80::201:2ff:fe03:405": true, "192.0.2.9": false} {
		got := (gid{value: gidOf(addr), ifindex: lo.Index}).belongsTo(*lo, verbs.RoCE)
		if got != want {
			t.Errorf("%s belongs to the interface: %v", addr, got)
		}
	}
}

func TestUnusableDevicesAreRefusedWithTheReason(t *testing.T) {
	defer func(class string) { deviceClass = class }(deviceClass)
	deviceClass = "."
	describe := func(p ports) verbs.DeviceInfo {
		return verbs.DeviceInfo{Name: "dev0", Unusable: p.unusable(), Ports: []verbs.PortInfo{{Active: true}}}
	}
	good := describe(ports{transport: verbs.RoCE, gidRoom: 16})
	for reason, p := range map[string]ports{
		"no reliable connections": {transport: otherTransport, gidRoom: 1}, "RoCE is switched off": {transport: verbs.RoCE},
	} {
		err := checkUsable([]verbs.DeviceInfo{describe(p)}, nil)
		if err == nil || errors.Is(err, verbs.ErrNoDevice) || !strings.Contains(err.Error(), reason) {
			t.Errorf("got %v, want %q", err, reason)
		}
		err = checkUsable([]verbs.DeviceInfo{describe(p), good}, nil)
		if err != nil {
			t.Errorf("beside a good device: %v", err)
		}
	}
}
