package pairing

import (
	"crypto/rand"
	"encoding/binary"
	"fmt"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// probeACKTimeout is 67 ms, so that a lost packet is repeated within a probe's time.
const probeACKTimeout = 14

// probe is a short-lived QP that sends one packet of a path's full MTU, and receives one.
// It has queues of its own, so that many paths can be tried before a device is chosen, and
// so that a connection's queues see nothing of it.
type probe struct {
	stack *Stack
	path  path
	psn   uint32
	// received gets the peer's packet, and failed the first failure. Neither follows close.
	received func(packet []byte)
	failed   func(error)

	id verbs.PairedID
	pd verbs.PD
	mr verbs.MR
	cq verbs.CQ
	qp verbs.QP
	// in and out are the two packets.
	in, out verbs.Segment

	// acknowledged means that some device has taken our packet.
	acknowledged bool
	// calling means that a call of the provider is unfinished, which close waits for.
	calling, closed bool
}

func newNonce() (n nonce) {
	// It never fails.
	_, _ = rand.Read(n[:])
	return n
}

// newPSN is random, so that a QP which we reach by mistake drops our packets.
func newPSN() uint32 {
	n := newNonce()
	return binary.BigEndian.Uint32(n[:]) & maxNumber
}

// create makes the QP and posts its receive. Neither callback runs inside the call.
func (p *probe) create(created func()) {
	p.stack.undestroyed++
	p.psn, p.calling = newPSN(), true
	p.stack.host.Defer(func() {
		var err error
		p.id, err = p.stack.rdma.NewPairedID(p.path.local)
		p.proceed(err, func() { p.allocate(created) })
	})
}

// proceed follows each call of the provider.
func (p *probe) proceed(err error, next func()) {
	p.calling = false
	switch {
	case p.closed:
		p.destroy()
	case err != nil:
		p.fail(err)
	default:
		next()
	}
}

func (p *probe) allocate(created func()) {
	p.calling = true
	p.id.Path().Device.AllocPD(func(pd verbs.PD, err error) {
		p.pd = pd
		p.proceed(err, func() { p.register(created) })
	})
}

func (p *probe) register(created func()) {
	mtu := p.path.mtu
	memory := make([]byte, 2*mtu)
	p.calling = true
	p.pd.Register(memory, verbs.LocalWrite, func(mr verbs.MR, err error) {
		p.mr = mr
		p.proceed(err, func() {
			p.in = verbs.Segment{Bytes: memory[:mtu], Key: mr.LocalKey()}
			p.out = verbs.Segment{Bytes: memory[mtu:], Key: mr.LocalKey()}
			p.createCQ(created)
		})
	})
}

func (p *probe) createCQ(created func()) {
	p.calling = true
	cfg := verbs.CQConfig{Depth: 3, Notify: func() { p.stack.host.Defer(p.poll) }}
	p.id.Path().Device.CreateCQ(cfg, func(cq verbs.CQ, err error) {
		p.cq = cq
		p.proceed(err, func() { p.createQP(created) })
	})
}

func (p *probe) createQP(created func()) {
	p.calling = true
	sizes := verbs.QPSizes{SendDepth: 1, ReceiveDepth: 1, SendSegments: 1, ReceiveSegments: 1}
	p.id.CreateQP(p.pd, verbs.QPConfig{SendCQ: p.cq, ReceiveCQ: p.cq, Sizes: sizes}, func(qp verbs.QP, err error) {
		p.qp = qp
		if err == nil {
			_, err = qp.PostReceive([]verbs.ReceiveRequest{{Segments: []verbs.Segment{p.in}}})
		}
		p.proceed(err, created)
	})
}

func (p *probe) queuePair() queuePair { return queuePair{p.qp.Number(), p.psn} }

// connect sends nothing. Packets are taken from connected on.
func (p *probe) connect(peer queuePair, class uint8, connected func()) {
	p.calling = true
	p.id.ConnectQP(verbs.PairedParams{
		Remote: p.path.remote, RemoteQP: peer.Number, PSN: p.psn, RemotePSN: peer.PSN, MTU: p.path.mtu,
		TypeOfService: class, ACKTimeout: probeACKTimeout, RetryCount: maxRetries,
	}, func(err error) {
		p.proceed(err, func() {
			connected()
			p.poll()
		})
	})
}

// send fills the packet up with zeros.
func (p *probe) send(nonces ...nonce) {
	for i, n := range nonces {
		copy(p.out.Bytes[i*len(n):], n[:])
	}
	_, err := p.qp.PostSend([]verbs.SendRequest{{Op: verbs.OpSend, Flags: verbs.Signalled, Segments: []verbs.Segment{p.out}}})
	if err != nil {
		p.fail(err)
	}
}

func (p *probe) poll() {
	if p.closed {
		return
	}
	var batch [2]verbs.Completion
	n, err := 0, p.cq.Arm(verbs.ArmAny)
	if err == nil {
		n, err = p.cq.Poll(batch[:])
	}
	if err != nil {
		p.fail(err)
	}
	for _, c := range batch[:n] {
		switch {
		case p.closed:
		case c.Status != verbs.StatusOK:
			p.fail(c.Err())
		case c.Op == verbs.OpSend:
			p.acknowledged = true
		case int(c.Bytes) != p.path.mtu:
			p.fail(errWrongHost)
		default:
			p.received(p.in.Bytes)
		}
	}
}

func (p *probe) fail(err error) {
	if !p.closed {
		p.close()
		p.failed(fmt.Errorf("%v: %w", p.path, err))
	}
}

func (p *probe) close() {
	if p.closed {
		return
	}
	p.closed = true
	if !p.calling {
		p.destroy()
	}
}

// destroy closes the next object that exists, in the contract's order.
func (p *probe) destroy() {
	next := func(err error) {
		if err != nil {
			p.stack.host.Logger().Warn("close a probe of pairing", "device", p.path.local.Device, "error", err)
		}
		p.destroy()
	}
	id, cq, mr, pd := p.id, p.cq, p.mr, p.pd
	switch {
	case id != nil:
		p.id = nil
		id.Close(p.destroy)
	case cq != nil:
		p.cq = nil
		cq.Close(next)
	case mr != nil:
		p.mr = nil
		mr.Close(next)
	case pd != nil:
		p.pd = nil
		pd.Close(next)
	default:
		p.stack.destroyed()
	}
}
