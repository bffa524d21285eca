package iwarp

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/mpa"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/rdmap"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/sock"
)

// siw replies before it listens to its socket, and overlooks what lands in
// between until more comes. So a peer that has not answered our first FPDU gets
// an empty Write after firstRepeat, and one more after lastRepeat.
const (
	firstRepeat = 100 * time.Millisecond
	lastRepeat  = time.Second
)

var (
	errMarkers  = fmt.Errorf("the peer needs MPA markers: %w", errors.ErrUnsupported)
	errRevision = fmt.Errorf("%w: it answered MPA revision 1 with revision 2", mpa.ErrMalformed)
)

func (id *streamID) Connect(params verbs.ConnParams) error {
	err := id.prepare("connect", routeResolved, params)
	if err != nil {
		return err
	}
	err = id.openSocket()
	if err != nil {
		return err
	}
	options := id.stack.options
	id.request = mpa.Handshake{Revision: 1, CRC: options.CRC}
	r := &id.request
	if !options.Revision1 {
		r.Revision, r.Enhanced, r.IRD, r.ORD = 2, true, id.qp.ird, id.qp.ord
		r.PeerToPeer, r.WriteRTR = options.PeerToPeer, options.PeerToPeer
	}
	request := id.request
	request.PrivateData = params.PrivateData
	id.handshake = request.Append(make([]byte, 0, 32+len(params.PrivateData)), mpa.Request)
	id.state, id.initiator = dialling, true

	dst := id.remote
	if id.dualStack && dst.Addr().Is4() {
		dst = netip.AddrPortFrom(netip.AddrFrom16(dst.Addr().As16()), dst.Port())
	}
	err = id.fd.Connect(dst)
	if err != nil {
		id.end(err)
	} else {
		// Over loopback the connection is there already.
		id.sendRequest()
	}
	return nil
}

func (id *streamID) openSocket() error {
	if id.fd != sock.None {
		return nil
	}
	fd, err := sock.Open(syscall.SOCK_STREAM, id.remote.Addr())
	if err == nil {
		err = fd.SetTOS(id.tos)
	}
	if err == nil && id.pinned {
		err = fd.DialFrom(id.local, id.remote)
	}
	id.fd, err = fd.Unless(err)
	return err
}

func (id *streamID) sendRequest() {
	n, errno := id.fd.Write(id.handshake)
	var err error
	id.handshake = id.handshake[n:]
	switch {
	case errno != 0 && errno != syscall.EAGAIN:
		err = errno
	case len(id.handshake) > 0:
		err = id.watchFor(verbs.Writable)
	default:
		err = id.awaitReply()
	}
	if err != nil {
		id.end(err)
	}
}

func (id *streamID) awaitReply() error {
	local, err := id.fd.Local()
	if err != nil {
		return err
	}
	if local == id.remote {
		// TCP lets a dial to a free local port connect to itself. A reset leaves
		// nothing behind that would keep a server from that port.
		_ = unix.SetsockoptLinger(int(id.fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
		return syscall.ECONNREFUSED
	}
	id.state, id.local, id.handshake = awaitingReply, local, nil
	return id.watchFor(verbs.Readable)
}

func (id *streamID) readReply() {
	reply, rest, whole, err := id.readHandshake(mpa.Reply)
	switch {
	case err != nil:
		id.end(id.explainNoReply(err))
	case !whole:
	case reply.Reject:
		id.raise(verbs.Event{Kind: verbs.EventRejected, Status: -int(syscall.ECONNRESET), PrivateData: reply.PrivateData})
		id.hangUp()
	case reply.Markers:
		id.end(errMarkers)
	case reply.Revision > id.request.Revision:
		id.end(errRevision)
	default:
		id.establish(reply, rest)
	}
}

// explainNoReply adds the likely reasons why a server gave no MPA reply.
func (id *streamID) explainNoReply(err error) error {
	const wrongKind = "another kind of server may be listening on that port"
	switch {
	case errors.Is(err, mpa.ErrMalformed):
	case !errors.Is(err, syscall.ECONNRESET):
		return err
	case id.request.Enhanced && !id.request.PeerToPeer:
		// Intel's E810 resets such a dial.
		return fmt.Errorf("%w (%s, or an adapter that needs iwarp.Provider's PeerToPeer or Revision1)", err, wrongKind)
	}
	return fmt.Errorf("%w (%s)", err, wrongKind)
}

// yielder is a host that lets a dialling goroutine run first, so that its first message
// can join the first FPDU.
type yielder interface{ DeferPastYield(func()) }

// establish takes the responder's terms (RFC 6581, section 9).
func (id *streamID) establish(reply mpa.Handshake, rest []byte) {
	q := id.qp
	q.start(reply.CRC || id.request.CRC)
	fault := rdmap.None
	switch {
	case reply.Enhanced && reply.ORD != mpa.AnyDepth && reply.ORD > q.ird:
		fault = rdmap.IRDTooLow
	case reply.PeerToPeer && id.request.PeerToPeer && !reply.WriteRTR:
		fault = rdmap.NoMatchRTR
	case reply.Enhanced:
		q.ord = min(q.ord, reply.IRD)
	}
	if fault != rdmap.None {
		id.state = accepting
		q.terminate(rdmap.Terminate{Fault: fault})
		return
	}
	id.state = established
	id.raise(verbs.Event{
		Kind: verbs.EventEstablished, PrivateData: reply.PrivateData,
		InitiatorDepth: int(q.ord), ResponderResources: int(q.ird),
	})
	// A responder waits for our first FPDU, in any mode.
	q.out.owesEmptyWrite = true
	host, ok := id.stack.host.(yielder)
	if ok {
		host.DeferPastYield(q.schedule)
	} else {
		q.schedule()
	}
	q.feed(rest)
}

// onFirstWrite follows our first FPDU.
func (id *streamID) onFirstWrite() {
	if id.initiator && !id.qp.in.started {
		id.setTimer(firstRepeat, func() {
			id.repeatEmptyWrite()
			id.setTimer(lastRepeat, id.repeatEmptyWrite)
		})
	}
}

func (id *streamID) repeatEmptyWrite() {
	id.stopTimer()
	id.qp.out.owesEmptyWrite = true
	id.qp.schedule()
}
