//go:build linux

package integration

import (
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/badlink"
	"github.com/rdmareactor/rdmareactor/tests/internal/traffic"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

var seed = flag.Uint64("seed", 1, "the seed of the order, the sizes and the breaks")

type combination struct {
	layer                       string
	provider                    providerChoice
	shared, resume, tls, spread bool
}

type providerChoice string

const (
	onlyProvider providerChoice = ""
	anyProvider  providerChoice = "any"
	// pairedPorts are those of package badlink.
	pairedPorts providerChoice = "paired"
)

// combinations lists those of the layers with the providers and all the other features.
func combinations(layers []string, providers ...providerChoice) (all []combination) {
	for _, layer := range layers {
		for _, provider := range providers {
			for n := range 1 << 4 {
				all = append(all, combination{layer, provider, n&1 != 0, n&2 != 0, n&4 != 0, n&8 != 0})
			}
		}
	}
	return all
}

var layerNames = []string{"messages", "streams", "calls", "gRPC", "transfers"}

// refusal follows "Features together" in docs/embedding.md.
func (c combination) refusal() string {
	if c.layer == "transfers" && c.resume {
		return "Resume"
	}
	return ""
}

func TestEveryCombinationWorksOrIsRefused(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	all := combinations(layerNames, onlyProvider, anyProvider, pairedPorts)
	random := rand.New(rand.NewPCG(*seed, 0))
	random.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	for i, c := range all[:bed.Scale(len(all), 6)] {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			testenv.CheckLeaks(t)
			s := newSetup(t, c, badlink.Conditions{})
			exchange, err := s.connect(c)
			want := c.refusal()
			if want != "" {
				if !errors.Is(err, conn.ErrInvalid) || !strings.Contains(err.Error(), want) {
					t.Fatalf("got %v; want a refusal of %s", err, want)
				}
				return
			}
			bed.Must(t, err)
			s.exercise(c, exchange, newSource(*seed, i))
			s.wantPaired(c)
		})
	}
}

// setup is two ends with the features of a combination.
type setup struct {
	t                    *testing.T
	client, server       *reactor.Reactor
	clientCfg, serverCfg conn.Config
	// providers are the client's.
	providers []*faulttest.Provider
	resumed   chan conn.Break
	// link carries the paired connections, and those that a test has it relay.
	link *badlink.Link
}

func newSource(seed uint64, stream int) *rand.ChaCha8 {
	var key [32]byte
	binary.BigEndian.PutUint64(key[:], seed)
	binary.BigEndian.PutUint64(key[8:], uint64(stream))
	return rand.NewChaCha8(key)
}

func newSetup(t *testing.T, c combination, conditions badlink.Conditions) *setup {
	s := &setup{t: t, resumed: make(chan conn.Break, 1000), link: badlink.New(*seed, conditions)}
	t.Cleanup(s.link.Close)
	switchAddr, err := s.link.Switch("127.0.0.1:0")
	bed.Must(t, err)
	start := func(wrap func(verbs.Provider) verbs.Provider) *reactor.Reactor {
		cfg := reactor.Config{SharedMemory: reactor.SharedMemoryOff}
		switch c.provider {
		case onlyProvider:
			cfg.Provider = wrap(testenv.Provider())
		case anyProvider:
			cfg.Provider = reactor.Any{RDMA: wrap(ibv.Provider{}), Fallback: wrap(iwarp.Provider{})}
		case pairedPorts:
			ports, sockets := badlink.Providers(switchAddr)
			cfg.Provider = reactor.Any{RDMA: wrap(ports), Fallback: sockets}
		}
		if c.shared {
			cfg.SharedMemory = reactor.SharedMemoryOn
		}
		r := bed.Reactor(t, cfg)
		// Rings then come at once, and go and come again at random.
		(*engine.Engine)(r).Config().SharedMemory.Churn = 7
		return r
	}
	plain := func(p verbs.Provider) verbs.Provider { return p }
	s.server, s.client = start(plain), start(func(p verbs.Provider) verbs.Provider {
		s.providers = append(s.providers, faulttest.Wrap(p, 1))
		return s.providers[len(s.providers)-1]
	})
	if c.resume {
		s.serverCfg = conn.Config{Resume: testenv.Patience, BreakTimeout: time.Minute}
		s.clientCfg = s.serverCfg
		s.clientCfg.OnResume = func(_ *conn.Conn, b conn.Break) { s.resumed <- b }
	}
	if c.tls {
		s.clientCfg.TLS, s.serverCfg.TLS = bed.MutualTLS(t, testenv.Addr().String())
	}
	if c.spread {
		s.serverCfg.Spread = []*reactor.Reactor{start(plain), start(plain)}
	}
	return s
}

// exercise has messages of every size echoed, and breaks a resumable link under one.
func (s *setup) exercise(c combination, exchange exchangeFunc, source *rand.ChaCha8) {
	const rounds = 6
	breakAt, buffer := rand.New(source).IntN(rounds), make([]byte, traffic.MaxSize)
	for n := range rounds {
		breaks := c.resume && n == breakAt
		for _, p := range s.providers {
			if breaks {
				p.Post(breakLinks)
			}
		}
		err := exchange(bed.Context(s.t), traffic.Payload(source, buffer))
		if err != nil {
			s.t.Fatalf("round %d: %v", n, err)
		}
		if breaks {
			bed.Receive(s.t, s.resumed)
		}
	}
}

// wantPaired fails if a combination that should pair has fallen back.
func (s *setup) wantPaired(c combination) {
	if c.provider == pairedPorts && s.providers[0].Live().QPs == 0 {
		s.t.Error("no connection is paired")
	}
}

func breakLinks(s *faulttest.Stack) {
	for _, id := range s.IDs() {
		s.Break(id)
	}
}
