package pairing

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// A probe's times count from when both ends have made their QPs, so that a queue in a
// driver is not held against a path.
const (
	// answerTimeout is the longest silence of a listener that owes a message.
	answerTimeout = 2 * time.Second
	// headStart is how long the best path is tried alone.
	headStart = 100 * time.Millisecond
	// probeTimeout is how long a path may carry nothing. If the packet has been
	// acknowledged, its answer gets answerTimeout.
	probeTimeout = 400 * time.Millisecond
	// probeTick is the step in which that is counted, so that a pause of ours uses up only one.
	probeTick = 50 * time.Millisecond
	// gracePeriod is how long a path that works waits for a better one.
	gracePeriod = 50 * time.Millisecond
)

var (
	errNoAnswer = fmt.Errorf("the listener did not answer within %v", answerTimeout)
	errNoEcho   = fmt.Errorf("no answer within %v", probeTimeout)
	errNotOurs  = errors.New("the server does not pair: it is an older release, or another program")
)

// search is a dialler's search for a path, which stands for the resolution of its address.
type search struct {
	id          *id
	destination destination
	// pairs is zero until the listener has sent its addresses.
	pairs      int
	candidates []*candidate
	// silence watches the listener. next starts the other paths, and then ends the grace period.
	silence, next verbs.Timer
	// proven means that the grace period has begun.
	proven, over bool
}

// candidate is one path of a search.
type candidate struct {
	path   path
	number uint8
	// probe is nil until the path is tried.
	probe    *probe
	deadline verbs.Timer
	waited   time.Duration
	// nonce goes by the socket, and secret by the path. peerSecret comes by the path.
	nonce, secret, peerSecret nonce
	stage                     probeStage
	// connected and peerConnected are for the two QPs.
	connected, peerConnected bool
	failure                  error
}

type probeStage uint8

const (
	probeCreating probeStage = iota
	probeOffered
	probeConnecting
	probeSent
	probeAcknowledged
	probeProven
)

func (s *search) start() {
	stack := s.id.stack
	s.silence = stack.host.NewTimer(func() { s.fail(errNoAnswer) })
	s.next = stack.host.NewTimer(s.advance)
	stack.sockets.CheckDirect(s.destination.source, s.destination.remote.Addr(), func(err error) {
		if s.over {
			return
		}
		if err == nil {
			err = s.dial()
		}
		if err != nil {
			s.fail(err)
		}
	})
}

func (s *search) dial() (err error) {
	c := s.id.channel
	c.handler = s
	s.silence.Reset(answerTimeout)
	c.socket, err = s.id.stack.sockets.DialSocket(s.destination.source, s.destination.remote, func(local netip.AddrPort) []byte {
		s.id.path.Local = local
		return encodeOffer(local)
	}, c)
	return err
}

func (s *search) handle(k kind, body []byte) error {
	s.silence.Reset(answerTimeout)
	switch {
	case k == kindDecline:
		return fmt.Errorf("the listener declined: %q", body)
	case k == kindReject:
		s.stop()
		return s.id.rejected(body)
	case k == kindAddresses && s.pairs == 0:
		return s.plan(body)
	case k != kindCreated && k != kindConnected && k != kindFailed:
		return errMalformed
	}
	p, reason, err := parseFields[progress](body)
	if err != nil || int(p.Probe) >= len(s.candidates) || s.candidates[p.Probe].probe == nil {
		return errMalformed
	}
	return s.progressed(s.candidates[p.Probe], k, p.QP, reason)
}

func (s *search) ended(err error) {
	_, ofSocket := errors.AsType[syscall.Errno](err)
	switch {
	case errors.Is(err, io.EOF):
		s.fail(errHungUp)
	case ofSocket:
		s.fail(err)
	case errors.Is(err, errMalformed) && s.pairs == 0:
		s.failLastingly(errNotOurs)
	default:
		s.failLastingly(err)
	}
}

func (s *search) plan(body []byte) error {
	peer, err := parseAddresses(body)
	if err != nil {
		return err
	}
	var ranked []path
	ranked, s.pairs = rank(usable(s.id.stack.rdma.PortAddresses()), peer)
	for i, p := range choose(ranked, s.destination.pair) {
		s.candidates = append(s.candidates, &candidate{path: p, number: uint8(i)})
	}
	switch {
	case s.pairs == 0:
		return errors.New("the two hosts have no ports of the same kind")
	case len(s.candidates) == 0:
		return fmt.Errorf("there is no pair of ports %d, but only %d", s.destination.pair, s.pairs)
	}
	s.try(s.candidates[0])
	return nil
}

func (s *search) try(c *candidate) {
	c.nonce, c.secret = newNonce(), newNonce()
	c.deadline = s.id.stack.host.NewTimer(func() { s.expired(c) })
	c.probe = &probe{
		stack: s.id.stack, path: c.path,
		received: func(packet []byte) { s.answered(c, packet) },
		failed:   func(err error) { s.lost(c, err) },
	}
	// Our own driver's time is not the listener's silence.
	s.silence.Stop()
	c.probe.create(func() {
		c.stage = probeOffered
		s.silence.Reset(answerTimeout)
		s.id.channel.send(kindTry, appendFields(nil, try{
			Probe: c.number, To: uint8(c.path.remoteIndex), Class: s.id.options.TypeOfService, MTU: uint16(c.path.mtu),
			From: encodeAddress(c.path.local, c.path.localPort), QP: c.probe.queuePair(), Nonce: c.nonce,
		}))
	})
}

func (s *search) progressed(c *candidate, k kind, peer queuePair, reason []byte) error {
	switch {
	case c.failure != nil:
	case k == kindFailed:
		c.probe.fail(fmt.Errorf("the listener says %q", reason))
	case k == kindCreated && c.stage == probeOffered && peer.valid():
		c.stage = probeConnecting
		c.deadline.Reset(probeTick)
		if c.number == 0 {
			s.next.Reset(headStart)
		}
		c.probe.connect(peer, s.id.options.TypeOfService, func() {
			c.connected = true
			c.sendIfConnected()
		})
	case k == kindConnected && c.stage == probeConnecting:
		c.peerConnected = true
		c.sendIfConnected()
	default:
		return errMalformed
	}
	return nil
}

func (c *candidate) sendIfConnected() {
	if c.connected && c.peerConnected {
		c.stage = probeSent
		c.probe.send(c.secret)
	}
}

// answered takes a packet that only the socket's peer could have made, and only from ours.
func (s *search) answered(c *candidate, packet []byte) {
	const size = len(nonce{})
	if nonce(packet) != c.secret || nonce(packet[size:]) != c.nonce {
		c.probe.fail(errWrongHost)
		return
	}
	c.stage, c.peerSecret = probeProven, nonce(packet[2*size:])
	c.deadline.Stop()
	if !s.proven {
		s.proven = true
		s.next.Reset(gracePeriod)
	}
	s.decide()
}

func (s *search) expired(c *candidate) {
	c.waited += probeTick
	switch {
	case c.waited < probeTimeout:
		c.deadline.Reset(probeTick)
	case c.stage == probeSent && c.probe.acknowledged:
		c.stage = probeAcknowledged
		c.deadline.Reset(answerTimeout)
	default:
		c.probe.fail(errNoEcho)
	}
}

func (s *search) lost(c *candidate, why error) {
	c.failure = why
	c.deadline.Stop()
	if c.number == 0 && !s.proven {
		s.advance()
	}
	s.decide()
}

// advance ends the head start, or the grace period.
func (s *search) advance() {
	best := slices.IndexFunc(s.candidates, (*candidate).works)
	if best >= 0 {
		s.succeed(s.candidates[best])
		return
	}
	s.proven = false
	for _, c := range s.candidates {
		if c.probe == nil {
			s.try(c)
		}
	}
}

func (c *candidate) works() bool { return c.stage == probeProven && c.failure == nil }

// decide ends the search if the best path that is left works, or if none is left.
func (s *search) decide() {
	best := slices.IndexFunc(s.candidates, func(c *candidate) bool { return c.failure == nil })
	switch {
	case best < 0 && len(s.candidates) == 1:
		s.failLastingly(s.candidates[0].failure)
	case best < 0:
		s.failLastingly(fmt.Errorf("none of %d paths works; the best is %w", len(s.candidates), s.candidates[0].failure))
	case s.candidates[best].works():
		s.succeed(s.candidates[best])
	}
}

func (s *search) succeed(c *candidate) {
	s.stop()
	s.id.resolved(c.path, request{Probe: c.number, Pair: uint16(c.path.pair), Pairs: uint16(s.pairs), Secret: c.peerSecret})
}

// failLastingly is for what a later dial would meet too, unlike a listener that is busy or restarts.
func (s *search) failLastingly(why error) {
	s.id.stack.remember(s.destination, why)
	s.fail(why)
}

func (s *search) fail(why error) {
	if s.over {
		return
	}
	s.stop()
	s.id.fail(verbs.EventAddrError, why)
}

func (s *search) stop() {
	s.over = true
	s.silence.Stop()
	s.next.Stop()
	for _, c := range s.candidates {
		if c.probe != nil {
			c.deadline.Stop()
			c.probe.close()
		}
	}
}
