// Package testenv tells tests which provider and address to use, so that one
// suite runs on the embedded provider over loopback and, under tests/vm/run, on
// the kernel's devices.
package testenv

import (
	"net/netip"
	"os"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// Patience is how long a test waits for an event before it fails.
var Patience = patience()

func patience() time.Duration {
	if InGuest() || Race {
		return 60 * time.Second
	}
	return 20 * time.Second
}

// Provider is the provider under test.
func Provider() verbs.Provider {
	name := os.Getenv("RDMAREACTOR_TEST_PROVIDER")
	switch name {
	case "ibv", "paired":
		return ibv.Provider{}
	case "", "iwarp":
		return iwarp.Provider{}
	default:
		panic("RDMAREACTOR_TEST_PROVIDER must be ibv, paired or iwarp, not " + name)
	}
}

// Paired reports whether Addr is on no device, so that Provider is reached only by pairing.
func Paired() bool { return os.Getenv("RDMAREACTOR_TEST_PROVIDER") == "paired" }

// Addr is the local address that tests listen on and dial.
func Addr() netip.Addr {
	addr := os.Getenv("RDMAREACTOR_TEST_ADDR")
	if addr != "" {
		return netip.MustParseAddr(addr)
	}
	return netip.AddrFrom4([4]byte{127, 0, 0, 1})
}

// HostPort joins Addr and a port.
func HostPort(port int) string { return netip.AddrPortFrom(Addr(), uint16(port)).String() }

// Device names the kernel device under test: rxe0, siw0, or none outside the guest.
func Device() string { return os.Getenv("RDMAREACTOR_TEST_DEVICE") }

// OnSIW reports whether Device is siw.
func OnSIW() bool { return Device() == "siw0" }

// Netdev names Device's network interface.
func Netdev() string { return os.Getenv("RDMAREACTOR_TEST_NETDEV") }

// InGuest reports whether tests/vm/run started the test.
func InGuest() bool { return Device() != "" }
