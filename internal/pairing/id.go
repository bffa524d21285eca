package pairing

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// defaultACKTimeout is 537 ms, as rdma_cm's is on RoCE.
const defaultACKTimeout = 17

// id is one end of a paired connection.
type id struct {
	stack   *Stack
	options verbs.IDOptions
	channel *channel
	stage   stage
	// search is a dialler's until it has a path. inner and the rest are set from then on.
	search *search
	inner  verbs.PairedID
	qp     verbs.QP
	path   verbs.Path
	// arrival has the dialler's terms at both ends.
	arrival
}

// arrival is a request and the path that it is for.
type arrival struct {
	route   path
	request request
	class   uint8
}

type stage uint8

const (
	idle stage = iota
	resolving
	resolved
	// connecting waits for the answer, and confirming for the dialler's QP.
	connecting
	confirming
	requested
	// accepting waits for the listener's QP, and accepted for the confirmation.
	accepting
	accepted
	established
	ended
	closed
)

func (i *id) expect(call string, s stage) error {
	switch i.stage {
	case s:
		return nil
	case ended:
		return fmt.Errorf("%s: the peer has given up: %w", call, syscall.ECONNRESET)
	default:
		return fmt.Errorf("%s comes at the wrong time for a paired connection: %w", call, syscall.EINVAL)
	}
}

func (i *id) raise(ev verbs.Event) {
	ev.ID = i
	i.stack.host.Defer(func() {
		if i.stage != closed {
			i.stack.sink.CMEvent(ev)
		}
	})
}

func (i *id) fail(kind verbs.EventKind, why error) {
	i.stage = ended
	i.channel.close()
	errno, ok := errors.AsType[syscall.Errno](why)
	if !ok {
		errno = syscall.EHOSTUNREACH
	}
	i.raise(verbs.Event{Kind: kind, Status: -int(errno), Cause: why})
}

func (i *id) SetOptions(options verbs.IDOptions) error {
	i.options = options
	i.class = cmp.Or(options.TypeOfService, i.class)
	return nil
}

func (i *id) Path() verbs.Path { return i.path }

func (i *id) ResolveAddr(src netip.Addr, dst netip.AddrPort) error {
	if i.inner != nil || i.stage != idle && i.stage != ended {
		return i.expect("ResolveAddr", idle)
	}
	d := destination{src, dst, i.options.PortPair}
	if !i.stack.HasPorts() {
		return errNoPort
	}
	err := i.stack.recall(d)
	if err != nil {
		return err
	}
	i.stage, i.path.Remote, i.channel = resolving, dst, new(channel)
	i.search = &search{id: i, destination: d}
	i.search.start()
	return nil
}

// resolved takes the outcome of the search.
func (i *id) resolved(route path, req request) {
	i.search, i.route, i.request = nil, route, req
	err := i.takePort()
	if err != nil {
		i.fail(verbs.EventAddrError, err)
		return
	}
	i.stage = resolved
	i.raise(verbs.Event{Kind: verbs.EventAddrResolved})
}

func (i *id) takePort() (err error) {
	i.inner, err = i.stack.rdma.NewPairedID(i.route.local)
	if err != nil {
		return err
	}
	i.channel.handler = i
	i.path = i.inner.Path()
	i.path.Local, i.path.Remote = i.channel.socket.Addrs()
	i.path.MTU = i.route.mtu
	i.path.Pairing = &verbs.Pairing{Local: i.route.local, Remote: i.route.remote, Pair: int(i.request.Pair), Pairs: int(i.request.Pairs)}
	return nil
}

func (i *id) ResolveRoute() error {
	err := i.expect("ResolveRoute", resolved)
	if err == nil {
		i.raise(verbs.Event{Kind: verbs.EventRouteResolved})
	}
	return err
}

func (i *id) CreateQP(pd verbs.PD, cfg verbs.QPConfig, result func(verbs.QP, error)) {
	if i.inner == nil || i.stage == closed {
		result(nil, i.expect("CreateQP", resolved))
		return
	}
	i.inner.CreateQP(pd, cfg, func(qp verbs.QP, err error) {
		if err == nil {
			i.qp = qp
		}
		result(qp, err)
	})
}

// terms checks our half of the handshake, whose private data is limited as rdma_cm's is.
func (i *id) terms(call string, s stage, p verbs.ConnParams) (terms, error) {
	err := i.expect(call, s)
	if err != nil {
		return terms{}, err
	}
	limits := i.path.Device.Info().Limits
	room := limits.AcceptData
	if s == resolved {
		room = limits.ConnectData
	}
	if i.qp == nil {
		return terms{}, fmt.Errorf("%s needs a queue pair: %w", call, syscall.EINVAL)
	}
	return terms{
		QP:                 queuePair{i.qp.Number(), newPSN()},
		InitiatorDepth:     uint8(min(p.InitiatorDepth, limits.InitiatorDepth, math.MaxUint8)),
		ResponderResources: uint8(min(p.ResponderResources, limits.ResponderResources, math.MaxUint8)),
		RetryCount:         min(p.RetryCount, maxRetries),
		RNRRetryCount:      min(p.RNRRetryCount, maxRetries),
	}, checkPrivateData(p.PrivateData, room)
}

func checkPrivateData(data []byte, limit int) error {
	if len(data) > limit {
		return fmt.Errorf("%w: %d bytes, and the handshake carries %d", verbs.ErrPrivateDataSize, len(data), limit)
	}
	return nil
}

func (i *id) Connect(p verbs.ConnParams) (err error) {
	i.request.Terms, err = i.terms("Connect", resolved, p)
	if err != nil {
		return err
	}
	i.stage, i.request.ACKTimeout = connecting, i.options.ACKTimeout
	i.channel.send(kindRequest, append(appendFields(nil, i.request), p.PrivateData...))
	return nil
}

func (i *id) Accept(p verbs.ConnParams) error {
	own, err := i.terms("Accept", requested, p)
	if err != nil {
		return err
	}
	answer := append(appendFields(nil, own), p.PrivateData...)
	i.connectQP(accepting, own, i.request.Terms, func() {
		i.stage = accepted
		i.channel.send(kindAccept, answer)
	})
	return nil
}

// connectQP takes the timeout and the retry counts from where rdma_cm does.
func (i *id) connectQP(meanwhile stage, own, peer terms, connected func()) {
	i.stage = meanwhile
	i.inner.ConnectQP(verbs.PairedParams{
		Remote: i.route.remote, RemoteQP: peer.QP.Number, PSN: own.QP.PSN, RemotePSN: peer.QP.PSN, MTU: i.route.mtu,
		TypeOfService: i.class, ACKTimeout: cmp.Or(i.options.ACKTimeout, i.request.ACKTimeout, defaultACKTimeout),
		RetryCount: i.request.Terms.RetryCount, RNRRetryCount: peer.RNRRetryCount,
		InitiatorDepth: int(min(own.InitiatorDepth, peer.ResponderResources)), ResponderResources: int(own.ResponderResources),
	}, func(err error) {
		switch {
		case i.stage != meanwhile:
		case err != nil:
			i.fail(verbs.EventConnectError, err)
		default:
			connected()
		}
	})
}

func (i *id) handle(k kind, body []byte) error {
	switch {
	case i.stage <= connecting && (k == kindCreated || k == kindConnected || k == kindFailed):
		// It is news of a probe that we no longer need.
	case i.stage == connecting && k == kindReject:
		return i.rejected(body)
	case i.stage == connecting && k == kindAccept:
		return i.answered(body)
	case i.stage >= accepted && k == kindConfirm:
		i.NoteEarlyReceive()
	default:
		return errMalformed
	}
	return nil
}

func (i *id) rejected(data []byte) error {
	i.stage = ended
	i.channel.close()
	i.raise(verbs.Event{Kind: verbs.EventRejected, Status: verbs.RejectByPeer, PrivateData: bytes.Clone(data)})
	return nil
}

func (i *id) answered(body []byte) error {
	peer, data, err := parseFields[terms](body)
	if err != nil || !peer.valid() {
		return errMalformed
	}
	own := i.request.Terms
	ev := verbs.Event{
		Kind: verbs.EventEstablished, PrivateData: bytes.Clone(data),
		InitiatorDepth: int(min(own.InitiatorDepth, peer.ResponderResources)), ResponderResources: int(min(own.ResponderResources, peer.InitiatorDepth)),
	}
	i.connectQP(confirming, own, peer, func() {
		i.stage = established
		i.channel.send(kindConfirm, nil)
		i.raise(ev)
	})
	return nil
}

// NoteEarlyReceive implements verbs.EarlyReceiver.
func (i *id) NoteEarlyReceive() {
	if i.stage == accepted {
		i.stage = established
		i.raise(verbs.Event{Kind: verbs.EventEstablished})
	}
}

func (i *id) ended(err error) {
	switch {
	case i.stage != established && errors.Is(err, io.EOF):
		i.fail(verbs.EventConnectError, errHungUp)
	case i.stage != established:
		i.fail(verbs.EventConnectError, err)
	case errors.Is(err, io.EOF):
		i.stage = ended
		i.raise(verbs.Event{Kind: verbs.EventDisconnected})
	default:
		i.fail(verbs.EventDisconnected, err)
	}
}

func (i *id) Reject(data []byte) error {
	err := i.expect("Reject", requested)
	if err == nil {
		err = checkPrivateData(data, i.path.Device.Info().Limits.RejectData)
	}
	if err != nil {
		return err
	}
	i.stage = ended
	i.channel.send(kindReject, data)
	i.channel.close()
	return nil
}

func (i *id) Disconnect() error {
	if i.qp == nil || i.stage == closed {
		return fmt.Errorf("disconnect: %w", syscall.ENOTCONN)
	}
	// It fails only if the device has gone.
	i.qp.Fail(func(error) {})
	if i.stage != ended {
		i.stage = ended
		i.channel.close()
		i.raise(verbs.Event{Kind: verbs.EventDisconnected})
	}
	return nil
}

func (i *id) Close(done func()) {
	i.stage = closed
	if i.search != nil {
		i.search.stop()
	}
	if i.channel != nil {
		i.channel.close()
	}
	if i.inner == nil {
		i.stack.host.Defer(done)
		return
	}
	i.inner.Close(done)
}

func (*id) Bind(netip.AddrPort) error        { return unsupported("port of its own") }
func (*id) Listen(_ int, result func(error)) { result(unsupported("port of its own")) }
func (*id) Join(netip.Addr) error            { return unsupported("multicast") }
func (*id) Leave(netip.Addr) error           { return unsupported("multicast") }
