//go:build linux && !rdmavm

package transfer_test

import (
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

func onProfile(t *testing.T, profile verbstest.Profile, lockedAtServer, lockedAtClient int) (s setup) {
	s.serverSide.Provider = verbstest.NewStrict(t, iwarp.Provider{}, profile, lockedAtServer)
	s.clientSide.Provider = verbstest.NewStrict(t, iwarp.Provider{}, profile, lockedAtClient)
	return s
}

var profiles = []verbstest.Profile{verbstest.MLX5, verbstest.BnxtRE, verbstest.IRDMA, verbstest.ERDMA}

func TestModelOnProfiles(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	for i, profile := range profiles {
		t.Run(string(profile), func(t *testing.T) { runModel(t, onProfile(t, profile, 8<<20, 8<<20), uint64(100+i), 8) })
	}
}

// Each case writes a region and reads it back, and counts the passes that were messages.
func TestWhatTravelsAsMessages(t *testing.T) {
	const size, low = 10 << 20, 8 << 20
	perPeer := transfer.RegionConfig{Allow: func(transfer.Peer) conn.Access { return readWrite }}
	shared := transfer.RegionConfig{SharedKey: true}
	for name, c := range map[string]struct {
		profile                        verbstest.Profile
		region                         transfer.RegionConfig
		local                          conn.Access
		lockedAtServer, lockedAtClient int
		noReads                        bool
		passes                         int64
	}{
		"windows enforce each peer's rights":  {profile: verbstest.MLX5, region: perPeer},
		"no key opens it to every peer":       {profile: verbstest.BnxtRE, passes: 2},
		"one key serves all if that is asked": {profile: verbstest.BnxtRE, region: shared},
		"no key enforces each peer's rights":  {profile: verbstest.BnxtRE, region: perPeer, passes: 2},
		"a Read needs RemoteWrite":            {profile: verbstest.IRDMA, region: shared, passes: 1},
		"a Read has RemoteWrite":              {profile: verbstest.IRDMA, region: shared, local: conn.RemoteWrite},
		"one segment":                         {profile: verbstest.ERDMA, region: shared, local: conn.RemoteWrite},
		"no Reads":                            {profile: verbstest.MLX5, noReads: true, passes: 1},
		"the server cannot pin":               {profile: verbstest.MLX5, lockedAtServer: low, passes: 2},
		"the client cannot pin":               {profile: verbstest.MLX5, lockedAtClient: low, passes: 2},
		"neither can, and there is no window": {profile: verbstest.ERDMA, region: shared, lockedAtServer: low, lockedAtClient: low, passes: 2},
	} {
		t.Run(name, func(t *testing.T) {
			s := onProfile(t, c.profile, c.lockedAtServer, c.lockedAtClient)
			if c.noReads {
				s.server.Conn.ReadDepth = -1
			}
			b := newBed(t, s)
			mem := b.memory(1, size)
			roundTrip(b, b.share(mem, c.region), mem, b.register(b.memory(2, size), conn.LocalWrite|c.local))
			got := b.totals().BytesCopied
			if got != c.passes*size {
				t.Errorf("%d bytes travelled as messages; want %d", got, c.passes*size)
			}
		})
	}
}

func TestWriteOnlyRegionHasNoSharedKey(t *testing.T) {
	b := newBed(t, onProfile(t, verbstest.IRDMA, 0, 0))
	succeeds(t, b.share(b.memory(1, 100), transfer.RegionConfig{Access: conn.RemoteWrite}).Write(t.Context(), whole(b.region(2, 100))))
	got := b.totals().BytesCopied
	if got != 100 {
		t.Errorf("%d of 100 bytes travelled as messages", got)
	}
}

// Messages and one-sided operations then take different paths, which must keep their order.
func TestModelWithSharedMemory(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	side := reactor.Config{Provider: reactor.Any{}}
	runModel(t, setup{serverSide: side, clientSide: side}, 200, 60)
}
