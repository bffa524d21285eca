package reactor

import (
	"errors"
	"fmt"
	"strings"

	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// ProviderNamed turns a flag's value, "any", "auto", "ibv" or "iwarp" in any case,
// into a value for Config.Provider. For "auto" and "" that is nil.
func ProviderNamed(name string) (verbs.Provider, error) {
	switch strings.ToLower(strings.TrimSpace(name)) {
	case "auto", "":
		return nil, nil
	case "any":
		return Any{}, nil
	case "ibv":
		return ibv.Provider{}, nil
	case "iwarp":
		return iwarp.Provider{}, nil
	}
	return nil, fmt.Errorf("unknown provider %q; use auto, ibv or iwarp, or any for both", name)
}

func start(cfg engine.Config) (*engine.Engine, error) {
	switch p := cfg.Provider.(type) {
	case nil:
	case Any:
		return p.start(cfg)
	case *Any:
		return p.start(cfg)
	default:
		return engine.New(cfg)
	}
	cfg.Provider = ibv.Provider{}
	e, err := engine.New(cfg)
	// Falling back beside a real device would look healthy and reach nobody.
	if !errors.Is(err, verbs.ErrNoDevice) {
		return e, err
	}
	if cfg.Loop.Logger != nil {
		cfg.Loop.Logger.Info("using the embedded iWARP provider", "because", err)
	}
	cfg.Provider = iwarp.Provider{}
	return engine.New(cfg)
}
