package verbstest_test

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

func TestFabricConforms(t *testing.T) {
	addr := netip.MustParseAddr("192.0.2.1")
	for _, transport := range []verbs.Transport{verbs.RoCE, verbs.IWARP} {
		for seed := range uint64(3) {
			t.Run(fmt.Sprintf("%s/seed%d", transport, seed), func(t *testing.T) {
				f := verbstest.NewFabric(seed)
				verbstest.Run(t, verbstest.Target{Provider: f.AddNode(transport, addr).Provider(), Addr: addr})
				if live := f.Live(); live != (verbstest.Resources{}) {
					t.Errorf("still open: %+v", live)
				}
			})
		}
	}
}
