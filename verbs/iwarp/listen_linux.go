package iwarp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/mpa"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/sock"
)

const (
	// kernelBacklog is generous because an overflow costs a dialler a second.
	kernelBacklog = 4096
	// acceptPause is how long a listener rests when it cannot even refuse.
	acceptPause = 100 * time.Millisecond
)

var (
	errNoRequest = fmt.Errorf("the client sent no iWARP request within %v: %w", handshakeTimeout, syscall.ETIMEDOUT)
	errEvicted   = fmt.Errorf("the client had sent no iWARP request when its place was needed: %w", syscall.ETIMEDOUT)
	errEarlyData = fmt.Errorf("%w: it sent more before its request was answered", mpa.ErrMalformed)
)

// listener turns TCP connections into requests.
type listener struct {
	id *streamID
	// arriving holds those whose request is not whole yet, oldest first.
	arriving []*streamID
	backlog  int
	// reserve is a descriptor to give up in order to refuse a connection when
	// the process has no other.
	reserve sock.FD
	// behind means that acceptMore is due in the next round of the loop.
	behind bool
}

func backlogOrDefault(backlog int) int {
	if backlog <= 0 {
		return defaultBacklog
	}
	return backlog
}

func (id *streamID) Listen(backlog int, result func(error)) { result(id.listen(backlog)) }

func (id *streamID) listen(backlog int) error {
	if id.state != bound || id.qp != nil {
		return id.wrongState("listen on")
	}
	err := id.fd.Set(unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	if err != nil {
		return err
	}
	listenErr := unix.Listen(int(id.fd), max(backlog, kernelBacklog))
	if listenErr != nil {
		return os.NewSyscallError("listen", listenErr)
	}
	err = id.watchFor(verbs.Readable)
	if err != nil {
		return err
	}
	id.state, id.listener = listening, &listener{id: id, backlog: backlogOrDefault(backlog), reserve: reserveDescriptor()}
	return nil
}

func reserveDescriptor() sock.FD {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return sock.None
	}
	return sock.FD(fd)
}

// accept takes a slice of the kernel's queue. On a busy loop the socket's next turn comes
// only after that of every connection, so the rest follow one in each round, beside theirs.
func (l *listener) accept(budget int) {
	if l.take(budget) && !l.behind {
		l.behind = true
		l.id.stack.host.Defer(l.acceptMore)
	}
}

func (l *listener) acceptMore() {
	l.behind = false
	if l.id.state == listening && l.id.watch != nil {
		l.accept(1)
		l.id.stack.deliver()
	}
}

// take reports whether more connections may be waiting.
func (l *listener) take(budget int) (more bool) {
	if l.reserve == sock.None {
		l.reserve = reserveDescriptor()
	}
	for range budget {
		fd, remote, err := l.id.fd.Accept()
		switch {
		case err == nil:
			l.admit(fd, remote)
		case errors.Is(err, syscall.EAGAIN):
			return false
		case errors.Is(err, syscall.ECONNABORTED), errors.Is(err, syscall.EINTR):
		case errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ENFILE):
			if !l.shed() {
				return false
			}
		default:
			l.pause(err)
			return false
		}
	}
	return true
}

// shed deals with one connection while there are no descriptors, and reports
// whether more may be waiting.
func (l *listener) shed() bool {
	// Without a descriptor, accept fails even when nobody is waiting.
	n, _ := unix.Poll([]unix.PollFd{{Fd: int32(l.id.fd), Events: unix.POLLIN}}, 0)
	if n <= 0 {
		return false
	}
	if len(l.arriving) > 0 {
		l.evict()
		return true
	}
	l.reserve.Close()
	fd, _, err := l.id.fd.Accept()
	fd.Close()
	l.reserve = reserveDescriptor()
	if err != nil {
		l.pause(err)
	}
	return err == nil
}

func (l *listener) pause(cause error) {
	id := l.id
	id.stack.host.Logger().Warn("iwarp: cannot accept connections for now", "listener", id.local, "cause", cause)
	id.stopWatch()
	id.setTimer(acceptPause, func() {
		err := id.watchFor(verbs.Readable)
		if err != nil {
			l.pause(err)
		}
	})
}

func (l *listener) admit(fd sock.FD, remote netip.AddrPort) {
	id := l.id.stack.newStreamID()
	id.fd, id.state, id.listener, id.local, id.remote = fd, arriving, l, l.id.local, remote
	if id.local.Addr().IsUnspecified() {
		// This fails only for a dead socket, which the read below finds too.
		id.local, _ = fd.Local()
	}
	id.beginSorting()
	// The request has usually come by now.
	id.readRequest()
	if id.state != arriving {
		return
	}
	if len(l.arriving) == l.backlog {
		l.evict()
	}
	l.arriving = append(l.arriving, id)
	id.awaitRequest()
	err := id.watchFor(verbs.Readable)
	if err != nil {
		id.dropFor(err)
	}
}

// evict gives the oldest arrival a last chance to be whole. Refusing the newest
// instead would let silent sockets lock everyone out.
func (l *listener) evict() {
	oldest := l.arriving[0]
	oldest.readRequest()
	if oldest.state == arriving {
		oldest.dropFor(errEvicted)
	}
}

func (l *listener) close() {
	for len(l.arriving) > 0 {
		l.arriving[len(l.arriving)-1].drop()
	}
	l.reserve.Close()
}

// leaveBacklog ends an ID's arrival. It is then not watched until accepted.
func (id *streamID) leaveBacklog(next idState) {
	l := id.listener
	if id.timer != nil {
		i := slices.Index(l.arriving, id)
		l.arriving = slices.Delete(l.arriving, i, i+1)
	}
	id.stopTimer()
	id.stopWatch()
	id.state, id.listener = next, nil
}

func (id *streamID) drop() {
	id.leaveBacklog(closed)
	id.takeSocket().Close()
}

func (id *streamID) dropFor(cause error) {
	id.listener.report(id, cause)
	id.drop()
}

// report tells the listener's owner of a client that made no valid request.
func (l *listener) report(client *streamID, cause error) {
	l.id.raiseFailure(verbs.EventConnectError, &net.OpError{
		Op: "accept", Net: "iwarp", Addr: net.TCPAddrFromAddrPort(client.remote), Err: cause,
	})
}

func (id *streamID) readRequest() {
	if !id.sort() {
		return
	}
	request, rest, whole, err := id.readHandshake(mpa.Request)
	switch {
	case err != nil:
		id.dropFor(err)
	case len(rest) > 0:
		id.dropFor(errEarlyData)
	case whole:
		parent, data := id.listener.id, request.PrivateData
		id.request, id.request.PrivateData = request, nil
		id.leaveBacklog(requested)
		if request.Markers {
			parent.listener.report(id, errMarkers)
			id.refuse(nil)
			return
		}
		event := verbs.Event{
			Kind: verbs.EventConnectRequest, ID: id, Listener: parent, PrivateData: data,
			InitiatorDepth: maxReads, ResponderResources: maxReads,
		}
		if request.Enhanced {
			event.InitiatorDepth, event.ResponderResources = min(int(request.IRD), maxReads), min(int(request.ORD), maxReads)
		}
		id.stack.raise(pendingEvent{Event: event, subject: &id.identity, listener: &parent.identity})
	}
}
