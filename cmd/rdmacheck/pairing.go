package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// maxPortPairs is how many are tried, the best first.
	maxPortPairs = 16
	// pairEcho takes many packets of any MTU.
	pairEcho = 32 << 10
	// listedPairs is how many fit in a row.
	listedPairs = 4
)

const advicePairing = "pairing needs the provider any at both ends, a direct dial that passes no proxy, NAT, tunnel or loopback address, " +
	"and ports on one fabric (RoCE uses UDP port 4791); check RDMAREACTOR_PAIRING, _DEVICES and _GID_INDEX at both ends"

// checkPairing tells whether RDMA would work from an address that is not on an RDMA port,
// and between which ports. A fabric may connect only some of them, so one is enough.
func (c *client) checkPairing(ctx context.Context) (string, error) {
	info := c.control.Info()
	provider, _ := c.reactor.Provider.(reactor.Any)
	switch {
	case c.embedded():
		return "", nil
	case c.r.Provider() != provider.Name() || provider.NoPairing:
		return "", &verdict{status: statusSkip, detail: "it is switched off, or the provider is not any"}
	case info.Remote.Addr().IsLoopback():
		return "", &verdict{status: statusSkip, detail: "a dial to a loopback address is never paired"}
	case info.Transport == verbs.IWARP && info.Fallback == nil:
		return "", &verdict{status: statusSkip, detail: "iWARP has none"}
	}
	var (
		working []string
		failure error
		pairs   = 1
	)
	for pair := 1; pair <= pairs && ctx.Err() == nil; pair++ {
		pairing, err := c.tryPortPair(ctx, pair)
		if pairing != nil {
			pairs = min(pairing.Pairs, maxPortPairs)
		} else if info.Pairing != nil {
			pairs = min(info.Pairing.Pairs, maxPortPairs)
		}
		if err != nil {
			failure = errors.Join(failure, err)
			continue
		}
		working = append(working, pairing.String())
	}
	if len(working) == 0 {
		return "", &verdict{statusWarn, fmt.Sprint("a dial to an address that is on no RDMA port may take TCP: ", failure), advicePairing}
	}
	return fmt.Sprintf("%d of %d pairs of ports carry messages, such as %s", len(working), pairs,
		strings.Join(working[:min(len(working), listedPairs)], "; ")), nil
}

// tryPortPair returns the pairing if there was one, even if its echo failed.
func (c *client) tryPortPair(ctx context.Context, pair int) (*verbs.Pairing, error) {
	only := *c
	only.portPair = pair
	l, err := only.dial(ctx, serviceEcho, nil)
	if err != nil {
		return nil, err
	}
	defer l.drop()
	err = l.echo(ctx, pattern(pairEcho, uint64(pair)))
	if err == nil {
		err = l.close(ctx)
	}
	return l.Info().Pairing, err
}
