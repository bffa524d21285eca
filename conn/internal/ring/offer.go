package ring

import (
	"crypto/rand"
	"errors"
)

const (
	// An offer is a tag, the random part of a socket's name, and a token.
	offerTag   = 1
	secretSize = 16
	offerSize  = 1 + 2*secretSize
)

type (
	socketName [secretSize]byte
	token      [secretSize]byte
)

// ErrBusy means that the reactor has as many rings, or offers under way, as it may.
var ErrBusy = errors.New("the reactor has no room for more rings")

// Offer is a dialler's proposal of rings, until its peer has sent them.
type Offer struct {
	// Body is for a control frame.
	Body []byte

	hub      *Hub
	token    token
	user     User
	attached func(*Pair)
}

// Offer proposes rings. Unless it is cancelled first, attached gets them.
func (h *Hub) Offer(user User, attached func(*Pair)) (*Offer, error) {
	if len(h.offers) == maxOffers || h.pairs+len(h.offers) >= maxPairs {
		return nil, ErrBusy
	}
	if h.socket == nil {
		err := h.listen()
		if err != nil {
			return nil, err
		}
	}
	o := &Offer{hub: h, user: user, attached: attached}
	_, _ = rand.Read(o.token[:])
	o.Body = append(append([]byte{offerTag}, h.socket.name[:]...), o.token[:]...)
	h.offers[o.token] = o
	return o, nil
}

// Cancel withdraws an offer that has not been taken.
func (o *Offer) Cancel() {
	delete(o.hub.offers, o.token)
	o.hub.closeUnused()
}

// closeUnused closes what only an offer could bring into use again.
func (h *Hub) closeUnused() {
	if len(h.offers) > 0 {
		return
	}
	for c := range h.accepted {
		if c.count == 0 {
			c.close()
		}
	}
	if len(h.accepted) == 0 && h.socket != nil {
		h.stopListening()
	}
}

// IsOffer reports whether the body of a control frame is one.
func IsOffer(body []byte) bool { return len(body) >= offerSize && body[0] == offerTag }

// Accept answers the peer's offer with new rings, which are not yet attached.
func (h *Hub) Accept(offer []byte, user User) (*Pair, error) {
	if h.pairs+len(h.offers) >= maxPairs {
		return nil, ErrBusy
	}
	name, secret := socketName(offer[1:]), token(offer[1+secretSize:])
	c := h.dialled[name]
	if c != nil {
		p, err := c.sendPair(secret, user)
		// The peer closes a channel that it has no use for.
		if !c.closed {
			return p, err
		}
	}
	c, err := h.dial(name)
	if err != nil {
		return nil, err
	}
	return c.sendPair(secret, user)
}
