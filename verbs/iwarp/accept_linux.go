package iwarp

import (
	"net/netip"
	"sync/atomic"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/mpa"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/sock"
)

func (id *streamID) Accept(params verbs.ConnParams) error {
	err := id.prepare("accept", requested, params)
	if err != nil {
		return err
	}
	err = id.watchFor(verbs.Readable)
	if err != nil {
		return err
	}
	q, options := id.qp, id.stack.options
	reply, ord := id.request.Answer(q.ird, q.ord, options.CRC)
	reply.PrivateData = params.PrivateData
	q.start(reply.CRC)
	q.ord, q.out.held, q.in.sendRTR, q.in.readRTR = ord, true, reply.SendRTR, reply.ReadRTR
	id.state = accepting
	err = id.sendReply(reply)
	switch {
	case err != nil:
		id.lost(err)
	case !reply.PeerToPeer:
		id.state = established
		id.raise(verbs.Event{Kind: verbs.EventEstablished})
		if options.SendFirstAfter > 0 {
			id.setTimer(options.SendFirstAfter, id.release)
		}
	}
	return nil
}

// sendReply needs no second try, since the socket's buffer is empty.
func (id *streamID) sendReply(reply mpa.Handshake) error {
	b := reply.Append(id.stack.batch.scratch[:0], mpa.Reply)
	n, errno := id.fd.Write(b)
	switch {
	case errno != 0:
		return errno
	case n < len(b):
		return syscall.ENOBUFS
	}
	return nil
}

func (id *streamID) Reject(privateData []byte) error {
	if id.state != requested {
		return id.wrongState("reject")
	}
	err := checkPrivateData(privateData)
	if err != nil {
		return err
	}
	id.refuse(privateData)
	return nil
}

func (id *streamID) refuse(privateData []byte) {
	reply, _ := id.request.Answer(0, 0, false)
	reply.Reject, reply.PrivateData = true, privateData
	// A dialler that is gone needs no answer. Nothing of its is unread, so the
	// close is orderly and the kernel goes on delivering the reply.
	_ = id.sendReply(reply)
	id.takeSocket().Close()
	id.hangUp()
}

// ticket is a request that belongs to no stack.
type ticket struct {
	fd            sock.FD
	local, remote netip.AddrPort
	request       mpa.Handshake
	used          atomic.Bool
}

func (id *streamID) Detach() (verbs.Ticket, error) {
	if id.state != requested {
		return nil, id.wrongState("detach")
	}
	if id.qp != nil {
		return nil, invalid("cannot detach a request that has a QP")
	}
	id.state = closed
	return &ticket{fd: id.takeSocket(), local: id.local, remote: id.remote, request: id.request}, nil
}

func (t *ticket) Discard() {
	if !t.used.Swap(true) {
		t.fd.Close()
	}
}

func redeem(from verbs.Ticket) (*ticket, error) {
	t, ok := from.(*ticket)
	if !ok {
		if from != nil {
			from.Discard()
		}
		return nil, invalid("the ticket is not from this provider")
	}
	if t.used.Swap(true) {
		return nil, invalid("the ticket was used already")
	}
	return t, nil
}

func (s *stack) Adopt(from verbs.Ticket) (verbs.ID, error) {
	t, err := redeem(from)
	if err != nil {
		return nil, err
	}
	id := s.newStreamID()
	id.fd, id.state, id.local, id.remote, id.request = t.fd, requested, t.local, t.remote, t.request
	return id, nil
}
