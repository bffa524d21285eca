package iwarp

import (
	"fmt"
	"net/netip"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/mpa"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/sock"
)

// streamID is a reliable ID: a TCP listener or one end of a TCP connection.
type streamID struct {
	identity
	qp *streamQP
	// listener is the ID's own while it listens, and its parent's while it arrives.
	listener *listener
	// sorting is set on a listener that shares its port, and on its arrivals at first.
	sorting *sorting
	// handshake holds a request to write, or the part of a request or reply read.
	handshake []byte
	// request is the handshake's first half, without its private data.
	request mpa.Handshake
	// pinned means that the caller chose the source address.
	pinned, initiator bool
}

var errHungUp = fmt.Errorf("the peer closed the connection during the handshake: %w", syscall.ECONNRESET)

func (s *stack) newStreamID() *streamID {
	id := &streamID{}
	id.identity = identity{stack: s, self: id, fd: sock.None}
	return id
}

func (id *streamID) connecting() bool { return id.state == dialling || id.state == awaitingReply }
func (id *streamID) connected() bool  { return id.state == accepting || id.state == established }

func (id *streamID) Bind(addr netip.AddrPort) error {
	if id.state != idle {
		return id.wrongState("bind")
	}
	err := id.bind(syscall.SOCK_STREAM, addr)
	if err == nil {
		id.state = bound
	}
	return err
}

func (id *streamID) ResolveAddr(src netip.Addr, dst netip.AddrPort) error {
	return id.resolve(src, dst, func(netip.Addr) error {
		id.pinned = src.IsValid()
		return nil
	})
}

func (id *streamID) CreateQP(pd verbs.PD, cfg verbs.QPConfig, result func(verbs.QP, error)) {
	result(id.createQP(pd, cfg))
}

func (id *streamID) createQP(pd verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	switch {
	case id.qp != nil:
		return nil, invalid("the ID has a QP already")
	case id.state == idle || id.state == listening || id.state >= ended:
		return nil, id.wrongState("create a QP on")
	}
	q := &streamQP{id: id}
	err := q.init(id.stack, q, id.stack.nextQPNumber(), pd, cfg)
	if err != nil {
		return nil, err
	}
	id.qp = q
	return q, nil
}

// prepare checks the terms of a Connect or Accept, and gives them to the QP.
func (id *streamID) prepare(action string, from idState, params verbs.ConnParams) error {
	if id.state != from {
		return id.wrongState(action)
	}
	err := checkPrivateData(params.PrivateData)
	if err != nil {
		return err
	}
	if id.qp == nil || id.qp.state != verbs.QPInit {
		return invalid("cannot %s without a fresh QP", action)
	}
	id.qp.ird = uint16(clamp(params.ResponderResources, 0, maxReads))
	id.qp.ord = uint16(clamp(params.InitiatorDepth, 0, maxReads))
	return nil
}

func (id *streamID) watchFor(want verbs.Readiness) (err error) {
	if id.watch != nil {
		return id.watch.Want(want)
	}
	id.watch, err = id.stack.host.Watch(int(id.fd), want, id.ready)
	return err
}

func (id *streamID) ready(ready verbs.Readiness) {
	switch id.state {
	case accepting, established:
		if ready&verbs.Readable != 0 {
			id.qp.receive()
		}
		if ready&verbs.Writable != 0 && id.connected() {
			id.qp.resume()
		}
	case listening:
		id.listener.accept(acceptBudget)
	case arriving:
		id.readRequest()
	case dialling:
		id.sendRequest()
	case awaitingReply:
		id.readReply()
	default:
	}
	id.stack.deliver()
}

// readHandshake reads more of a request or reply. Once that is whole it returns
// it, with the bytes that came after it.
func (id *streamID) readHandshake(kind mpa.Kind) (h mpa.Handshake, rest []byte, whole bool, err error) {
	b := id.stack.inbox[:mpa.MaxHandshake]
	had := copy(b, id.handshake)
	n, errno := id.fd.Read(b[had:])
	switch {
	case errno == syscall.EAGAIN:
		return h, nil, false, nil
	case errno != 0:
		return h, nil, false, errno
	case n == 0:
		return h, nil, false, errHungUp
	}
	b = b[:had+n]
	h, size, err := mpa.Parse(b, kind)
	if size == 0 {
		id.handshake = append(id.handshake, b[had:]...)
		return h, nil, false, err
	}
	id.handshake, h.PrivateData = nil, append([]byte(nil), h.PrivateData...)
	return h, b[size:], true, nil
}

// onFirstFrame follows the peer's first FPDU.
func (id *streamID) onFirstFrame() {
	id.stopTimer()
	id.release()
	if id.state == accepting {
		id.state = established
		id.raise(verbs.Event{Kind: verbs.EventEstablished})
	}
}

// release lets a responder send.
func (id *streamID) release() {
	if id.qp.out.held {
		id.qp.out.held = false
		id.qp.schedule()
	}
}

func (id *streamID) Disconnect() error {
	if id.connected() {
		// A device would have sent what was posted before this call.
		id.qp.transmit()
	}
	switch {
	case id.connected():
		id.state = established
		id.end(nil)
	case id.state != ended:
		return id.wrongState("disconnect")
	}
	return nil
}

// lost ends a connection whose socket is of no more use.
func (id *streamID) lost(cause error) {
	id.takeSocket().Close()
	id.end(cause)
}

// end closes the connection or the attempt at one, and reports it.
func (id *streamID) end(cause error) {
	switch {
	case id.state == established:
		id.raise(verbs.Event{Kind: verbs.EventDisconnected, Cause: cause})
	case id.state != accepting:
		id.raiseFailure(dialFailure(cause), cause)
	case cause == nil:
		id.raiseFailure(verbs.EventConnectError, errHungUp)
	default:
		id.raiseFailure(verbs.EventConnectError, cause)
	}
	id.hangUp()
}

// hangUp gives up the socket, and flushes the QP.
func (id *streamID) hangUp() {
	if id.qp != nil && id.fd != sock.None && !id.connecting() {
		id.stack.closeGracefully(id.takeSocket(), id.qp.finalBytes())
	}
	id.takeSocket().Close()
	if id.qp != nil {
		id.qp.stop()
	}
	id.state, id.handshake = ended, nil
}

func (id *streamID) Close(done func()) {
	if id.state == listening {
		id.listener.close()
	}
	if id.state != closed {
		q := id.qp
		if q != nil {
			if q.srq == nil {
				// Only a shared receive must find its way back.
				q.in.receive = nil
			}
			q.destroy()
		}
		id.hangUp()
		id.state = closed
	}
	id.stack.host.Defer(done)
}

func (*streamID) Join(netip.Addr) error  { return invalid("only a datagram ID can join a group") }
func (*streamID) Leave(netip.Addr) error { return invalid("only a datagram ID can leave a group") }
