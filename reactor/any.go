package reactor

import (
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// Any is the default Config.Provider, and gives a reactor two providers. Its listeners take the
// clients of both on one address and port. Its dials try RDMA first and then fall
// back, and conn.Info tells which won and why. The reactor starts without a usable
// device, and uses one that appears later. The zero value is a good default.
type Any struct {
	// RDMA is the preferred provider. Nil means rdma-core, without siw.
	RDMA verbs.Provider
	// Fallback must always open. Nil means the embedded iWARP provider.
	Fallback verbs.Provider
	// NoPairing keeps connections from being paired, so that RDMA is used only for an
	// address that is on an RDMA port.
	NoPairing bool

	_ struct{}
}

// Name returns "any".
func (Any) Name() string { return "any" }

// Open fails, because only a reactor can run two providers. To wrap them, as
// package verbstest does, wrap each of the two fields.
func (Any) Open(verbs.Host, verbs.Sink) (verbs.Stack, error) {
	return nil, fmt.Errorf("reactor.Any must be Config.Provider itself; wrap its RDMA and its Fallback instead: %w", errors.ErrUnsupported)
}

func (a Any) start(cfg engine.Config) (*engine.Engine, error) {
	cfg.Provider, cfg.Devices.Fallback = a.RDMA, a.Fallback
	cfg.Devices.NoPairing = a.NoPairing
	if a.RDMA == nil {
		cfg.Provider = ibv.Provider{SkipSIW: true}
	}
	if a.Fallback == nil {
		cfg.Devices.Fallback = iwarp.Provider{}
	}
	kernel, ok := cfg.Provider.(ibv.Provider)
	if ok {
		// The fallback would hide a mistake.
		err := kernel.Validate()
		if err != nil {
			return nil, err
		}
		cfg.Devices.Probe = kernel.Check
	}
	return engine.New(cfg)
}
