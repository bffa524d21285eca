package reactor

import (
	"fmt"
	"strings"

	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// ProviderNamed turns a flag's value, "any", "ibv" or "iwarp" in any case, into a value
// for Config.Provider. "auto" and "" mean the same as "any".
func ProviderNamed(name string) (verbs.Provider, error) {
	switch strings.ToLower(strings.TrimSpace(name)) {
	case "any", "auto", "":
		return Any{}, nil
	case "ibv":
		return ibv.Provider{}, nil
	case "iwarp":
		return iwarp.Provider{}, nil
	}
	return nil, fmt.Errorf("unknown provider %q; use any, ibv or iwarp", name)
}

func start(cfg engine.Config) (*engine.Engine, error) {
	switch p := cfg.Provider.(type) {
	case nil:
		return Any{}.start(cfg)
	case Any:
		return p.start(cfg)
	case *Any:
		return p.start(cfg)
	}
	return engine.New(cfg)
}
