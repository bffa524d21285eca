//go:build linux

package main

import (
	"errors"
	"net/netip"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// noIO is the least provider that carries Sends between the connections of one
// loop. It checks nothing, so that a profile shows the framework alone. Methods
// that it leaves to its nil interfaces are never reached.
type noIO struct {
	verbs.Stack
	verbs.Device
	host     verbs.Host
	sink     verbs.Sink
	listener *noIOID
	qps      uint32
}

func (*noIO) Name() string { return "no I/O" }

func (p *noIO) Open(host verbs.Host, sink verbs.Sink) (verbs.Stack, error) {
	p.host, p.sink = host, sink
	return p, nil
}

func (*noIO) Info() verbs.DeviceInfo {
	const deep = 1 << 20
	return verbs.DeviceInfo{Name: "none0", Transport: verbs.RoCE, Capabilities: verbs.Capabilities{SRQ: true, RNRRetry: true},
		Limits: verbs.Limits{QPs: deep, QueueDepth: deep, CQDepth: deep, SRQDepth: deep, Segments: 4, MessageSize: deep}}
}

func (p *noIO) Devices(result func([]verbs.DeviceInfo, error)) {
	result([]verbs.DeviceInfo{p.Info()}, nil)
}

func (p *noIO) NewID(verbs.Service) (verbs.ID, error) { return &noIOID{stack: p}, nil }
func (p *noIO) Close(done func())                     { p.host.Defer(done) }
func (p *noIO) AllocPD(result func(verbs.PD, error))  { result(noIOPD{host: p.host}, nil) }

func (*noIO) CreateCQ(cfg verbs.CQConfig, result func(verbs.CQ, error)) {
	result(&noIOCQ{cfg: cfg}, nil)
}

type noIOPD struct {
	verbs.PD
	host verbs.Host
}

func (pd noIOPD) Register(_ []byte, _ verbs.Access, done func(verbs.MR, error)) {
	pd.host.Defer(func() { done(noIOMR{host: pd.host}, nil) })
}

func (noIOPD) CreateSRQ(cfg verbs.SRQConfig, result func(verbs.SRQ, error)) {
	result(&noIOSRQ{depth: cfg.Depth}, nil)
}

func (noIOPD) Close(result func(error)) { result(nil) }

type noIOMR struct {
	verbs.MR
	host verbs.Host
}

func (noIOMR) LocalKey() uint32         { return 1 }
func (m noIOMR) Close(done func(error)) { m.host.Defer(func() { done(nil) }) }

type noIOCQ struct {
	verbs.CQ
	cfg     verbs.CQConfig
	entries []verbs.Completion
	taken   int
	armed   bool
}

func (q *noIOCQ) Depth() int { return q.cfg.Depth }
func (q *noIOCQ) Arm(verbs.ArmMode) error {
	q.armed = true
	return nil
}
func (*noIOCQ) Close(result func(error)) { result(nil) }

func (q *noIOCQ) Poll(batch []verbs.Completion) (int, error) {
	n := copy(batch, q.entries[q.taken:])
	q.taken += n
	if q.taken == len(q.entries) {
		q.entries, q.taken = q.entries[:0], 0
	}
	return n, nil
}

func (q *noIOCQ) add(id uint64, op verbs.Opcode, qp uint32, size int) {
	q.entries = append(q.entries, verbs.Completion{ID: id, Op: op, QP: qp, Bytes: uint32(size)})
	if q.armed {
		q.armed = false
		q.cfg.Notify()
	}
}

type noIOReceive struct {
	id     uint64
	buffer []byte
}

type noIOSRQ struct {
	verbs.SRQ
	depth  int
	posted fifo.Queue[noIOReceive]
}

func (q *noIOSRQ) Depth() int             { return q.depth }
func (*noIOSRQ) Close(result func(error)) { result(nil) }

func (q *noIOSRQ) PostReceive(batch []verbs.ReceiveRequest) (int, error) {
	for _, r := range batch {
		q.posted.Push(noIOReceive{r.ID, r.Segments[0].Bytes})
	}
	return len(batch), nil
}

// noIOID is also its own QP.
type noIOID struct {
	verbs.ID
	verbs.QP
	stack  *noIO
	peer   *noIOID
	number uint32
	sizes  verbs.QPSizes
	cq     *noIOCQ
	srq    *noIOSRQ
}

func (id *noIOID) raise(ev verbs.Event) error {
	ev.ID = id
	id.stack.host.Defer(func() { id.stack.sink.CMEvent(ev) })
	return nil
}

func (id *noIOID) Path() verbs.Path {
	addr := netip.MustParseAddrPort("127.0.0.1:1")
	return verbs.Path{Device: id.stack, Port: 1, MTU: 4096, Local: addr, Remote: addr}
}

func (*noIOID) SetOptions(verbs.IDOptions) error { return nil }
func (*noIOID) Bind(netip.AddrPort) error        { return nil }

func (id *noIOID) Listen(_ int, result func(error)) {
	id.stack.listener = id
	result(nil)
}

func (id *noIOID) ResolveRoute() error  { return id.raise(verbs.Event{Kind: verbs.EventRouteResolved}) }
func (*noIOID) Disconnect() error       { return nil }
func (id *noIOID) Close(done func())    { id.stack.host.Defer(done) }
func (id *noIOID) Number() uint32       { return id.number }
func (id *noIOID) Sizes() verbs.QPSizes { return id.sizes }
func (*noIOID) Fail(result func(error)) { result(nil) }

func (id *noIOID) ResolveAddr(netip.Addr, netip.AddrPort) error {
	return id.raise(verbs.Event{Kind: verbs.EventAddrResolved})
}

func (id *noIOID) CreateQP(_ verbs.PD, cfg verbs.QPConfig, result func(verbs.QP, error)) {
	id.stack.qps++
	id.number, id.sizes, id.cq, id.srq = id.stack.qps, cfg.Sizes, cfg.SendCQ.(*noIOCQ), cfg.SRQ.(*noIOSRQ)
	result(id, nil)
}

func (id *noIOID) Connect(params verbs.ConnParams) error {
	id.peer = &noIOID{stack: id.stack, peer: id}
	return id.peer.raise(verbs.Event{Kind: verbs.EventConnectRequest, Listener: id.stack.listener, PrivateData: params.PrivateData})
}

func (id *noIOID) Accept(params verbs.ConnParams) error {
	return errors.Join(id.raise(verbs.Event{Kind: verbs.EventEstablished}),
		id.peer.raise(verbs.Event{Kind: verbs.EventEstablished, PrivateData: params.PrivateData}))
}

func (id *noIOID) PostSend(batch []verbs.SendRequest) (int, error) {
	for i := range batch {
		r, into, size := &batch[i], id.peer.srq.posted.Pop(), 0
		for _, s := range r.Segments {
			size += copy(into.buffer[size:], s.Bytes)
		}
		id.peer.cq.add(into.id, verbs.OpReceive, id.peer.number, size)
		if r.Flags&verbs.Signalled != 0 {
			id.cq.add(r.ID, r.Op, id.number, size)
		}
	}
	return len(batch), nil
}
