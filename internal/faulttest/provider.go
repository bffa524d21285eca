// Package faulttest wraps a provider and makes it misbehave, by chance or by script,
// or keep to the rules of one adapter's driver.
// It uses only its host's clock and timers, so on a simulated provider a run
// follows from its seeds. Package verbstest exports all but the scripts.
package faulttest

import (
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Provider is a provider with faults. Its methods may be called anywhere.
type Provider struct {
	inner    verbs.Provider
	seed     uint64
	odds     atomic.Pointer[Odds]
	script   atomic.Pointer[Script]
	injected atomic.Int64

	// These are set only by Strict.
	profile      *Profile
	lockedMemory int
	report       func(error)
	breaches     atomic.Int64

	mu     sync.Mutex
	pinned pinned
	opened uint64
	stacks []*Stack
	live   Objects
}

// Objects counts what has been made and not yet closed.
type Objects struct {
	Stacks, IDs, PDs, QPs, CQs, SRQs, Regions, Windows, Addresses int
}

// Wrap returns a provider that behaves like inner until it is given odds or a
// script.
func Wrap(inner verbs.Provider, seed uint64) *Provider {
	p := &Provider{inner: inner, seed: seed}
	p.SetOdds(Odds{})
	p.SetScript(Script{})
	return p
}

// SetOdds replaces the odds. What is already delayed stays so.
func (p *Provider) SetOdds(odds Odds) { p.odds.Store(&odds) }

// SetScript replaces the script. What is already held stays so.
func (p *Provider) SetScript(script Script) { p.script.Store(&script) }

// Injected counts the faults so far, by chance and by script.
func (p *Provider) Injected() int { return int(p.injected.Load()) }

// Live counts the open objects of all stacks.
func (p *Provider) Live() Objects {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.live
}

func (p *Provider) count(kind *int, change int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	*kind += change
}

// countClose counts one object fewer, unless closing it failed.
func (p *Provider) countClose(kind *int, err error) error {
	if err == nil {
		p.count(kind, -1)
	}
	return err
}

// Post runs act on the loop of each open stack, and does not wait for it.
func (p *Provider) Post(act func(*Stack)) {
	p.mu.Lock()
	stacks := slices.Clone(p.stacks)
	p.mu.Unlock()
	for _, s := range stacks {
		s.host.Post(func() {
			if !s.closed {
				act(s)
			}
		})
	}
}

// Name is that of the wrapped provider, whose peers and tickets this one shares.
func (p *Provider) Name() string { return p.inner.Name() }

// Simulator implements [loop.Simulated].
func (p *Provider) Simulator() loop.Simulator {
	simulated, ok := p.inner.(loop.Simulated)
	if ok {
		return simulated.Simulator()
	}
	return nil
}

// Open implements [verbs.Provider]. Each stack has its own stream of chance.
func (p *Provider) Open(host verbs.Host, sink verbs.Sink) (verbs.Stack, error) {
	p.mu.Lock()
	p.opened++
	random := rand.New(rand.NewPCG(p.seed, p.opened))
	p.mu.Unlock()
	s := newStack(p, host, sink, random)
	var err error
	s.inner, err = p.inner.Open(host, interceptor{s})
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stacks = append(p.stacks, s)
	p.live.Stacks++
	return s, nil
}

func (p *Provider) forget(s *Stack) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stacks = slices.DeleteFunc(p.stacks, func(other *Stack) bool { return other == s })
	p.live.Stacks--
}
