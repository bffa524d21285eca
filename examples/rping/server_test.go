//go:build linux

package main

import (
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

func TestPingsOnAnIWARPAdapter(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{Provider: verbstest.NewStrict(t, iwarp.Provider{}, verbstest.IRDMA, 0)})
	ctx, served := bed.Context(t), make(chan error, 1)
	s := settings{size: defaultSize, count: 3, validate: true}
	ln := bed.Listen(t, r, rawConfig(func(client *peer) {
		go func() { served <- serve(ctx, client, settings{size: s.size, validate: true}) }()
	}))
	s.addr = ln.Addr().String()
	bed.Must(t, runClient(ctx, r, s))
	bed.Must(t, bed.Receive(t, served))
}
