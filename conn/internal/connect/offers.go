package connect

import (
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/rdmareactor/rdmareactor/internal/pairing"
	"github.com/rdmareactor/rdmareactor/internal/tcpport"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// tookOffer deals with a request that offers to pair, and reports whether it was one. A raw
// listener leaves all private data to its application.
func (ln *Listener) tookOffer(ev verbs.Event) bool {
	request, ok := ev.ID.(tcpport.Hijacker)
	if !ok || ln.cfg.Raw != nil || !pairing.IsOffer(ev.PrivateData) {
		return false
	}
	hub := ln.network.engine.Hub()
	defer hub.CloseID(ev.ID, nil)
	provider, stack := hub.Pairing()
	switch {
	case provider == nil:
		pairing.Decline(request, "it has no RDMA device, or pairing is off")
	case ln.countOffer():
		offer, err := stack.Serve(request, ev.PrivateData, pairing.ServeConfig{
			Timeout: ln.cfg.HandshakeTimeout, TypeOfService: ln.cfg.Options.TypeOfService,
			Ended:     ln.offerEnded,
			Requested: func(ev verbs.Event) { ln.requested(ev, provider) },
		})
		ln.offers = append(ln.offers, offer)
		if err != nil {
			ln.offerEnded(offer, err)
		}
	default:
		// Falling back would cost the dialler its RDMA for good, where waiting costs a moment.
		pairing.Reject(request, refusalOfHandshakes.Encode())
	}
	return true
}

// countOffer gives an offer a place among the handshakes, if there is one.
func (ln *Listener) countOffer() bool {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if ln.handshakesLocked() >= ln.cfg.MaxHandshakes {
		ln.refused++
		return false
	}
	ln.pairings++
	return true
}

func (ln *Listener) offerEnded(offer *pairing.Offer, err error) {
	ln.mu.Lock()
	ln.pairings--
	ln.mu.Unlock()
	i := slices.Index(ln.offers, offer)
	ln.offers = slices.Delete(ln.offers, i, i+1)
	// A dialler may go at any time.
	if err != nil && !errors.Is(err, syscall.ECONNRESET) {
		ln.noteInvalid(fmt.Errorf("an offer to pair: %w", err))
	}
}

func (ln *Listener) closeOffers() {
	for len(ln.offers) > 0 {
		ln.offers[len(ln.offers)-1].Close()
	}
}
