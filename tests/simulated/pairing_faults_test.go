//go:build linux

package simulated

import (
	"errors"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/fsm"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// Each fault strikes after every number of steps of a dial. Whatever the dial then gives, it
// ends, and nothing of it is left.
func TestAFaultAtAnyStepOfPairingLeaksNothing(t *testing.T) {
	type scene struct {
		*dialSite
		client, server *pairingHost
		listener       *server
		dial           *outcome
	}
	const outage = 2 * time.Minute
	for name, strike := range map[string]func(scene){
		"the dialler aborts":       func(s scene) { s.dial.Abort() },
		"the dialler's end closes": func(s scene) { _ = s.client.Close() },
		"the server's end closes":  func(s scene) { _ = s.server.Close() },
		"the listener closes":      func(s scene) { _ = s.listener.Close() },
		"the dialler's port goes":  func(s scene) { s.client.rdma.RemoveDevice(s.client.gids[0]) },
		"the server's port goes":   func(s scene) { s.server.rdma.RemoveDevice(s.server.gids[0]) },
		"the fabric is cut":        func(s scene) { s.Cut(s.client.rdma, s.server.rdma) },
		"the offer is lost": func(s scene) {
			s.Cut(s.client.tcp, s.server.tcp)
			s.Advance(outage)
			s.Mend(s.client.tcp, s.server.tcp)
		},
		"the dialler dies": func(s scene) {
			s.Cut(s.client.tcp, s.server.tcp)
			s.Cut(s.client.rdma, s.server.rdma)
			_ = s.client.Close()
		},
		"the server freezes": func(s scene) {
			s.server.rdma.Freeze()
			s.Advance(outage)
			s.server.rdma.Thaw()
		},
	} {
		t.Run(name, func(t *testing.T) {
			for steps, opened := 0, false; !opened && !t.Failed(); steps++ {
				s := scene{dialSite: newDialSite(t)}
				s.client, s.server = s.twoHosts()
				s.listener = s.serve(s.server.Reactor, at(2), conn.Config{}, accept)
				s.Advance(slack)
				before := s.Live()
				s.dial = s.begin(s.client.Reactor, at(2), conn.Config{NoRetry: true})
				for range steps {
					s.Step()
				}
				opened = len(s.listener.opened) > 0 && s.dial.ended
				strike(s)
				s.Advance(outage)
				state := s.dial.State()
				if state != fsm.Established && state != fsm.Closed {
					t.Errorf("after %d steps: the dial is in %s", steps, state)
				}
				s.dial.Abort()
				s.Advance(outage)
				after := s.Live()
				// Each of the four devices keeps its PD.
				if after.IDs > before.IDs || after.QPs+after.CQs > 0 || after.PDs > 4 || s.Err() != nil {
					t.Errorf("after %d steps: %+v is left of %+v, and %v", steps, after, before, s.Err())
				}
			}
		})
	}
}

func TestRemovingTheDeviceEndsBothEndsOfAPairedConnection(t *testing.T) {
	s, near, far := newDialSite(t), new(inbox), new(inbox)
	client, server := s.twoHosts()
	s.serve(server.Reactor, at(2), far.config(conn.Config{}), accept)
	s.dial(client.Reactor, at(2), near.config(conn.Config{})).wantPaired(t, slack)
	client.rdma.RemoveDevice(client.gids[0])
	// The socket tells the peer, long before a heartbeat would.
	s.Advance(slack)
	removal, ok := errors.AsType[*verbs.DeviceError](near.err)
	if !ok || removal.Event != verbs.DeviceRemoved || far.err == nil {
		t.Errorf("the ends have %v and %v", near.err, far.err)
	}
}

func TestAMalformedOfferLeaksNothing(t *testing.T) {
	s := newDialSite(t)
	client, server := s.twoHosts()
	srv := s.serve(server.Reactor, at(2), conn.Config{MaxHandshakes: 1}, accept)
	s.Advance(slack)
	before := s.Live()
	stranger := s.start(client.tcp.Provider())
	for _, offer := range []string{"RxPr", "RxPr\x01short", "RxPr\x02", "RxPr\x01" + string(make([]byte, 18))} {
		o := s.dial(stranger, at(2), conn.Config{Raw: &conn.RawConfig{}, PrivateData: []byte(offer), NoRetry: true})
		if o.err == nil {
			t.Errorf("%q was accepted", offer)
		}
	}
	bed.Must(t, stranger.Close())
	s.Advance(time.Second)
	after := s.Live()
	if after != before {
		t.Errorf("%+v is left of %+v", after, before)
	}
	s.dial(client.Reactor, at(2), conn.Config{NoRetry: true}).wantPaired(t, slack)
	srv.want(t, 1, 1)
}

func TestPairingOnABadLink(t *testing.T) {
	s := newDialSite(t)
	client, server := s.twoHosts()
	bad := verbstest.Conditions{Delay: 20 * time.Millisecond, Loss: 0.05}
	s.SetConditions(client.rdma, server.rdma, bad)
	s.SetConditions(client.tcp, server.tcp, bad)
	srv := s.serve(server.Reactor, at(2), echoing, accept)
	const dials = 40
	paired := 0
	for range dials {
		in := new(inbox)
		o := s.dial(client.Reactor, at(2), in.config(conn.Config{}))
		bed.Must(t, o.err)
		s.wantEchoes(o.Conn, in)
		if o.Info().Pairing != nil {
			paired++
		}
		o.Abort()
		s.Advance(time.Minute)
	}
	srv.want(t, dials, dials)
	if paired < dials*9/10 {
		t.Errorf("%d of %d dials were paired", paired, dials)
	}
}

func TestADiallerThatWasPausedDoesNotBlameThePath(t *testing.T) {
	s := newDialSite(t)
	client, server := s.twoHosts()
	s.SetConditions(client.tcp, server.tcp, verbstest.Conditions{Delay: 10 * time.Millisecond})
	s.serve(server.Reactor, at(2), conn.Config{}, accept)
	for steps, ended := 0, false; !ended; steps++ {
		o := s.begin(client.Reactor, at(2), conn.Config{})
		for i := 0; i < steps && !o.ended; i++ {
			s.Step()
		}
		ended = o.ended
		client.rdma.Freeze()
		s.Advance(time.Second)
		client.rdma.Thaw()
		s.await(o).wantPaired(t, 2*time.Second)
		o.Abort()
		s.Advance(time.Second)
	}
}
