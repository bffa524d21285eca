package iwarp

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/sock"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/ud"
)

// A request is sent queryTries times, after waits that double from queryWait.
const (
	queryTries = 6
	queryWait  = 125 * time.Millisecond
	// keptAnswers is how many answers a listener can repeat.
	keptAnswers = 1024
)

var (
	errNoAnswer    = fmt.Errorf("no answer to %d datagram requests: %w", queryTries, syscall.ETIMEDOUT)
	errNotListened = fmt.Errorf("the endpoint does not listen: %w", syscall.ECONNREFUSED)
)

// query asks an endpoint for its Peer. It has a connected socket, because only
// such a one hears that a port is closed.
type query struct {
	fd      sock.FD
	watch   verbs.Watch
	token   uint64
	request []byte
	tries   int
}

func (id *datagramID) Connect(params verbs.ConnParams) error {
	if id.state != routeResolved {
		return id.wrongState("connect")
	}
	err := checkPrivateData(params.PrivateData)
	if err != nil {
		return err
	}
	q := &query{token: rand.Uint64()}
	q.request = ud.Packet{Kind: ud.Request, QP: uint32(id.local.Port()), Token: q.token, Payload: params.PrivateData}.Append(nil)
	fd, err := sock.Dial(id.local.Addr(), id.remote)
	if err == nil {
		q.watch, err = id.stack.host.Watch(int(fd), verbs.Readable, id.readAnswer)
	}
	q.fd, err = fd.Unless(err)
	if err == nil {
		id.state, id.query = awaitingReply, q
		id.ask()
	}
	return err
}

func (id *datagramID) ask() {
	q := id.query
	if q.tries == queryTries {
		id.failQuery(errNoAnswer)
		return
	}
	id.setTimer(queryWait<<q.tries, id.ask)
	q.tries++
	_, errno := q.fd.Write(q.request)
	if errno != 0 && errno != syscall.EAGAIN {
		id.failQuery(errno)
	}
}

func (id *datagramID) readAnswer(verbs.Readiness) {
	defer id.stack.deliver()
	b := id.stack.inbox[:ud.MaxHeader+maxPrivateData]
	n, errno := id.query.fd.Read(b)
	answer, ok := ud.Parse(b[:n])
	event := verbs.Event{Kind: verbs.EventRejected, Status: -int(syscall.ECONNRESET), PrivateData: slices.Clone(answer.Payload)}
	switch {
	case errno != 0 && errno != syscall.EAGAIN:
		id.failQuery(errno)
		return
	case !ok || answer.Token != id.query.token || answer.Kind < ud.Accept:
		return
	case answer.Kind == ud.NoListener:
		id.failQuery(errNotListened)
		return
	case answer.Kind == ud.Accept:
		event.Kind, event.Status, event.Peer = verbs.EventEstablished, 0, verbs.Peer{IP: id.remote.Addr(), QP: answer.QP}
	}
	id.endQuery()
	id.raise(event)
}

func (id *datagramID) failQuery(cause error) {
	id.endQuery()
	id.raiseFailure(dialFailure(cause), cause)
}

func (id *datagramID) endQuery() {
	q := id.query
	if q != nil {
		id.stopTimer()
		q.watch.Stop()
		q.fd.Close()
		id.state, id.query = ended, nil
	}
}

// answerer reports each request once, however often it is sent.
type answerer struct {
	// known holds the answer to each request, or nil while there is none.
	known            map[asker][]byte
	answered         fifo.Queue[asker]
	backlog, waiting int
}

type asker struct {
	sock.Far
	token uint64
}

// question is a request that awaits its answer.
type question struct {
	asker
	listener *datagramID
}

func (id *datagramID) Listen(backlog int, result func(error)) { result(id.listen(backlog)) }

func (id *datagramID) listen(backlog int) error {
	if id.state != bound {
		return id.wrongState("listen on")
	}
	id.state, id.answerer = listening, &answerer{known: map[asker][]byte{}, backlog: backlogOrDefault(backlog)}
	return nil
}

// asked handles a request that came to the local address to.
func (id *datagramID) asked(request ud.Packet, from sock.Far, to netip.Addr) {
	s, a, who := id.stack, id.answerer, asker{from, request.Token}
	if a == nil {
		_ = s.envelope.Send(id.fd, ud.Packet{Kind: ud.NoListener, Token: who.token}.Append(s.batch.scratch[:0]), to, from)
		return
	}
	answer, known := a.known[who]
	switch {
	case answer != nil:
		_ = s.envelope.Send(id.fd, answer, to, from)
	case !known && a.waiting < a.backlog && len(request.Payload) <= maxPrivateData:
		a.known[who] = nil
		a.waiting++
		child := s.newDatagramID()
		child.state, child.question = requested, &question{who, id}
		child.local = netip.AddrPortFrom(sock.Scoped(to.As16(), from.Scope), id.local.Port())
		child.remote = netip.AddrPortFrom(from.AddrPort().Addr(), uint16(request.QP))
		event := verbs.Event{Kind: verbs.EventConnectRequest, ID: child, Listener: id, PrivateData: slices.Clone(request.Payload)}
		s.raise(pendingEvent{Event: event, subject: &child.identity, listener: &id.identity})
	}
}

func (id *datagramID) Accept(params verbs.ConnParams) error {
	packet := ud.Packet{Kind: ud.Accept, QP: params.DatagramQP, Payload: params.PrivateData}
	if id.qp != nil && packet.QP == 0 {
		packet.QP = id.qp.number
	}
	return id.checkAndAnswer(packet)
}

func (id *datagramID) Reject(privateData []byte) error {
	return id.checkAndAnswer(ud.Packet{Kind: ud.Reject, Payload: privateData})
}

func (id *datagramID) checkAndAnswer(packet ud.Packet) error {
	if id.state != requested {
		return id.wrongState("answer")
	}
	err := checkPrivateData(packet.Payload)
	if err == nil {
		id.answer(packet)
	}
	return err
}

func (id *datagramID) answer(packet ud.Packet) {
	q := id.question
	id.state, id.question = ended, nil
	a := q.listener.answerer
	if a == nil {
		// The asker's next try finds the port closed.
		return
	}
	packet.Token = q.token
	a.known[q.asker] = packet.Append(nil)
	a.waiting--
	a.answered.Push(q.asker)
	if a.answered.Len() > keptAnswers {
		delete(a.known, a.answered.Pop())
	}
	// A lost answer is asked for again.
	_ = id.stack.envelope.Send(q.listener.fd, a.known[q.asker], id.local.Addr(), q.Far)
}
