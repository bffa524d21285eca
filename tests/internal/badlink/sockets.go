package badlink

import (
	"io"
	"net/netip"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/pairing"
	"github.com/rdmareactor/rdmareactor/internal/tcpport"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// longestWait is how long a socket's end waits for that of a queue pair, whose peer may
// never have come.
const longestWait = 2 * time.Second

// sockets is the embedded provider, but pairs over loopback too.
type sockets struct {
	iwarp.Provider
	machine *machine
}

func (p sockets) Open(host verbs.Host, sink verbs.Sink) (verbs.Stack, error) {
	s := &socketStack{Sink: sink, host: host, machine: p.machine}
	var err error
	s.Stack, err = p.Provider.Open(host, s)
	s.inner, _ = s.Stack.(tcpport.SocketStack)
	return s, err
}

// socketStack is also the sink of the stack that it wraps.
type socketStack struct {
	verbs.Stack
	verbs.Sink
	inner   tcpport.SocketStack
	host    verbs.Host
	machine *machine
}

func (s *socketStack) CheckDirect(_, _ netip.Addr, result func(error)) {
	s.host.Defer(func() { result(nil) })
}

func (s *socketStack) DialSocket(src netip.Addr, dst netip.AddrPort, greet func(netip.AddrPort) []byte, to tcpport.SocketReceiver) (tcpport.Socket, error) {
	return s.wrap(to, func(k tcpport.SocketReceiver) (tcpport.Socket, error) { return s.inner.DialSocket(src, dst, greet, k) })
}

func (s *socketStack) AdoptSocket(ticket verbs.Ticket, to tcpport.SocketReceiver) (tcpport.Socket, error) {
	return s.wrap(to, func(k tcpport.SocketReceiver) (tcpport.Socket, error) { return s.inner.AdoptSocket(ticket, k) })
}

func (s *socketStack) CMEvent(ev verbs.Event) {
	if ev.Kind == verbs.EventConnectRequest && pairing.IsOffer(ev.PrivateData) {
		ev.ID = offer{ev.ID, s}
	}
	s.Sink.CMEvent(ev)
}

type offer struct {
	verbs.ID
	stack *socketStack
}

func (o offer) Hijack(to tcpport.SocketReceiver) (tcpport.Socket, error) {
	return o.stack.wrap(to, o.ID.(tcpport.Hijacker).Hijack)
}

func (s *socketStack) wrap(to tcpport.SocketReceiver, open func(tcpport.SocketReceiver) (tcpport.Socket, error)) (tcpport.Socket, error) {
	k := &socket{SocketReceiver: to, machine: s.machine}
	var err error
	k.Socket, err = open(k)
	if err != nil {
		return nil, err
	}
	k.wait = s.host.NewTimer(k.end)
	return k, nil
}

// socket ends together with its connection's queue pair. On an adapter a send completes
// when it has arrived, so that the socket's end cannot overtake it. Here it could.
type socket struct {
	tcpport.Socket
	tcpport.SocketReceiver
	machine      *machine
	wait         verbs.Timer
	paired, over bool
}

func (k *socket) Send(b []byte) error {
	// Each end tells the other as soon as its queue pair is connected.
	id := k.machine.justConnected
	if id != nil {
		k.paired, id.socket = true, k
	}
	return k.Socket.Send(b)
}

func (k *socket) Ended(err error) {
	if k.paired {
		k.wait.Reset(longestWait)
		return
	}
	k.SocketReceiver.Ended(err)
}

func (k *socket) end() {
	if !k.over {
		k.Close()
		k.SocketReceiver.Ended(io.EOF)
	}
}

func (k *socket) Close() {
	k.over = true
	k.wait.Stop()
	k.Socket.Close()
}
