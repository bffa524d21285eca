package pairing

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/tcpport"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// maxReason is how many characters of an error go to the peer.
const maxReason = 200

// Offer is a listener's half of a search. It ends before its request is reported.
type Offer struct {
	stack   *Stack
	cfg     ServeConfig
	channel *channel
	// addresses is nil until the dialler has been sent them.
	addresses []verbs.PortAddress
	probes    [maxProbes]*responder
	deadline  verbs.Timer
	over      bool
}

// ServeConfig is what a listener wants of an offer.
type ServeConfig struct {
	// Timeout bounds the search.
	Timeout time.Duration
	// TypeOfService, if not zero, replaces the dialler's.
	TypeOfService uint8
	// Ended runs once, with an error if the dialler broke the protocol.
	Ended func(*Offer, error)
	// Requested then gets the request, if there is one. Its ID must be closed.
	Requested func(verbs.Event)
}

// responder is a probe that answers the dialler's.
type responder struct {
	probe
	secret nonce
	class  uint8
}

// Decline answers an offer with why the listener does not pair.
func Decline(request tcpport.Hijacker, why string) { answerOnce(request, kindDecline, []byte(why)) }

// Reject answers an offer as verbs.ID.Reject would its request.
func Reject(request tcpport.Hijacker, data []byte) { answerOnce(request, kindReject, data) }

func answerOnce(request tcpport.Hijacker, k kind, body []byte) {
	c := new(channel)
	// If this fails, closing the ID ends the socket.
	c.socket, _ = request.Hijack(c)
	c.send(k, body)
	c.close()
}

// Serve takes the socket of a request whose private data is an offer. No callback runs
// inside the call.
func (s *Stack) Serve(request tcpport.Hijacker, data []byte, cfg ServeConfig) (*Offer, error) {
	claimed, err := parseOffer(data)
	if err != nil {
		Decline(request, err.Error())
		return nil, err
	}
	o := &Offer{stack: s, cfg: cfg}
	o.channel = &channel{handler: o}
	o.channel.socket, err = request.Hijack(o.channel)
	if err != nil {
		return nil, err
	}
	o.deadline = s.host.NewTimer(o.Close)
	o.deadline.Reset(cfg.Timeout)
	s.host.Defer(func() { o.checkRoute(claimed) })
	return o, nil
}

// checkRoute keeps pairing from taking traffic round a proxy or a tunnel. The dialler is
// not told what the listener sees, which is what it would have to claim.
func (o *Offer) checkRoute(claimed netip.AddrPort) {
	if o.over {
		return
	}
	local, remote := o.channel.socket.Addrs()
	if withoutZone(remote) != claimed {
		o.decline("a proxy or NAT stands between the two ends")
		return
	}
	o.stack.sockets.CheckDirect(local.Addr(), remote.Addr(), func(err error) {
		own := usable(o.stack.rdma.PortAddresses())
		switch {
		case o.over:
		case err != nil:
			o.decline(err.Error())
		case len(own) == 0:
			o.decline("it has no active InfiniBand or RoCE port")
		default:
			o.addresses = own
			o.channel.send(kindAddresses, encodeAddresses(own))
		}
	})
}

func (o *Offer) decline(why string) {
	o.channel.send(kindDecline, []byte(why))
	o.Close()
}

func (o *Offer) handle(k kind, body []byte) error {
	switch k {
	case kindTry:
		return o.try(body)
	case kindRequest:
		return o.request(body)
	default:
		return errMalformed
	}
}

func (o *Offer) ended(err error) {
	if !errors.Is(err, errMalformed) {
		// A dialler that has found no path, or a quicker one, just goes.
		err = nil
	}
	o.end(err)
}

func (o *Offer) try(body []byte) error {
	t, path, err := parseTry(body, o.addresses)
	if err != nil || o.probes[t.Probe] != nil {
		return errMalformed
	}
	r := &responder{probe: probe{stack: o.stack, path: path}, secret: newNonce(), class: t.Class}
	if o.cfg.TypeOfService != 0 {
		r.class = o.cfg.TypeOfService
	}
	// Nothing goes to the address that the dialler has named until a packet has come from it.
	r.received = func(packet []byte) { r.send(nonce(packet), t.Nonce, r.secret) }
	r.failed = func(err error) {
		o.channel.send(kindFailed, fmt.Appendf(appendFields(nil, progress{Probe: t.Probe}), "%.*s", maxReason, errors.Unwrap(err)))
	}
	o.probes[t.Probe] = r
	r.create(func() {
		state := appendFields(nil, progress{t.Probe, r.queuePair()})
		o.channel.send(kindCreated, state)
		r.connect(t.QP, r.class, func() { o.channel.send(kindConnected, state) })
	})
	return nil
}

// request takes a path only from a dialler that our packet has reached on it.
func (o *Offer) request(body []byte) error {
	req, data, err := parseFields[request](body)
	if err != nil || req.Probe >= maxProbes || req.ACKTimeout > maxACKTimeout || !req.Terms.valid() || req.Pair == 0 || req.Pair > req.Pairs {
		return errMalformed
	}
	r := o.probes[req.Probe]
	if r == nil || r.secret != req.Secret {
		return errMalformed
	}
	c := o.channel
	i, err := o.stack.newRequest(arrival{r.path, req, r.class}, c)
	if err != nil {
		return err
	}
	// The socket is the ID's from here on.
	o.channel = new(channel)
	o.end(nil)
	o.cfg.Requested(verbs.Event{
		Kind: verbs.EventConnectRequest, ID: i, PrivateData: bytes.Clone(data),
		InitiatorDepth: int(req.Terms.ResponderResources), ResponderResources: int(req.Terms.InitiatorDepth),
	})
	return nil
}

// Close gives the search up.
func (o *Offer) Close() { o.end(nil) }

func (o *Offer) end(err error) {
	if o.over {
		return
	}
	o.over = true
	o.deadline.Stop()
	o.channel.close()
	for _, r := range o.probes {
		if r != nil {
			r.close()
		}
	}
	o.cfg.Ended(o, err)
}
