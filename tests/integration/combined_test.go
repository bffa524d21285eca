//go:build linux

package integration

import (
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
	roundtrip "github.com/rdmareactor/rdmareactor/tests/internal/echo"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

var seed = flag.Uint64("seed", 1, "the seed of the order, the sizes and the breaks")

type combination struct {
	layer                                    string
	anyProvider, shared, resume, tls, spread bool
}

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
	var all []combination
	for _, layer := range []string{"messages", "streams", "calls", "gRPC", "transfers"} {
		for n := range 1 << 5 {
			all = append(all, combination{layer, n&1 != 0, n&2 != 0, n&4 != 0, n&8 != 0, n&16 != 0})
		}
	}
	random := rand.New(rand.NewPCG(*seed, 0))
	random.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	for i, c := range all[:bed.Scale(len(all), 6)] {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			testenv.CheckLeaks(t)
			s := newSetup(t, c)
			exchange, err := layers[c.layer](s)
			want := c.refusal()
			if want != "" {
				if !errors.Is(err, conn.ErrInvalid) || !strings.Contains(err.Error(), want) {
					t.Fatalf("got %v; want a refusal of %s", err, want)
				}
				return
			}
			bed.Must(t, err)
			s.exercise(c, exchange, rand.New(rand.NewPCG(*seed, uint64(i))))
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
}

func newSetup(t *testing.T, c combination) *setup {
	s := &setup{t: t, resumed: make(chan conn.Break, 1000)}
	start := func(wrap func(verbs.Provider) verbs.Provider) *reactor.Reactor {
		cfg := reactor.Config{Provider: wrap(testenv.Provider()), SharedMemory: reactor.SharedMemoryOff}
		if c.anyProvider {
			cfg.Provider = reactor.Any{RDMA: wrap(ibv.Provider{}), Fallback: wrap(iwarp.Provider{})}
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
func (s *setup) exercise(c combination, exchange roundtrip.Func, random *rand.Rand) {
	rounds := bed.Scale(24, 8)
	breakAt := random.IntN(rounds)
	for n := range rounds {
		sent := bed.Payload(n, 1+random.IntN([]int{100, 5000, maxSize}[random.IntN(3)]))
		breaks := c.resume && n == breakAt
		for _, p := range s.providers {
			if breaks {
				p.Post(breakLinks)
			}
		}
		got, err := exchange(sent)
		if err != nil || string(got) != string(sent) {
			s.t.Fatalf("round %d: got %d bytes for %d, and %v", n, len(got), len(sent), err)
		}
		if breaks {
			bed.Receive(s.t, s.resumed)
		}
	}
}

func breakLinks(s *faulttest.Stack) {
	for _, id := range s.IDs() {
		s.Break(id)
	}
}
