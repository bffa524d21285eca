package ibv

import (
	"net/netip"
	"testing"
)

func TestARoCEPeerHasTheAddressOfItsGID(t *testing.T) {
	for _, c := range []struct{ gid, claimed, want string }{
		{"::ffff:192.0.2.7", "192.0.2.7:9", "192.0.2.7:9"},
		{"::ffff:192.0.2.7", "192.0.2.1:9", "192.0.2.7:9"},
		{"::ffff:192.0.2.7", "127.0.0.1:9", "192.0.2.7:9"},
		{"2001:db8::7", "192.0.2.1:9", "[2001:db8::7]:9"},
		{"fe80::7", "[fe80::7%eth0]:9", "[fe80::7%eth0]:9"},
	} {
		got := addrOfGID(netip.MustParseAddr(c.gid).As16(), netip.MustParseAddrPort(c.claimed))
		if got.String() != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}
