//go:build linux

package iwarp_test

import (
	"net/netip"
	"testing"

	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	for name, target := range map[string]verbstest.Target{
		"plain":      {Provider: iwarp.Provider{}, Addr: localhost.Addr()},
		"CRC":        {Provider: iwarp.Provider{CRC: true}, Addr: localhost.Addr()},
		"PeerToPeer": {Provider: iwarp.Provider{PeerToPeer: true}, Addr: localhost.Addr()},
		"revision1":  {Provider: iwarp.Provider{Revision1: true}, Addr: localhost.Addr(), FixedReadDepths: true},
		"IPv6":       {Provider: iwarp.Provider{}, Addr: netip.IPv6Loopback()},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			verbstest.Run(t, target)
		})
	}
}
