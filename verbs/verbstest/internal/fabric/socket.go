package fabric

import (
	"bytes"
	"errors"
	"io"
	"net/netip"
	"syscall"

	"github.com/rdmareactor/rdmareactor/internal/tcpport"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// socket is a TCP connection between two iWARP devices. It begins as an ID's request.
type socket struct {
	id       *id
	receiver tcpport.SocketReceiver
	// unread holds what has come while the socket had no loop.
	unread []func()
}

// socketStack is the stack of an iWARP node.
type socketStack struct{ *stack }

// CheckDirect implements [tcpport.SocketStack].
func (s socketStack) CheckDirect(_, dst netip.Addr, result func(error)) {
	if dst.IsLoopback() {
		result(errors.New("the route is loopback"))
		return
	}
	result(nil)
}

// DialSocket implements [tcpport.SocketStack].
func (s socketStack) DialSocket(src netip.Addr, dst netip.AddrPort, greet func(netip.AddrPort) []byte, to tcpport.SocketReceiver) (tcpport.Socket, error) {
	i := s.node.newID()
	s.own(i)
	k := &socket{id: i, receiver: to}
	i.socket = k
	err := i.route(src, dst)
	if err != nil {
		k.Close()
		return nil, err
	}
	i.stage, i.params.PrivateData = connecting, greet(i.local)
	far := s.node.findDevice(dst.Addr())
	if far != nil {
		i.out = &pipe{from: i.device, to: far}
		i.out.offer(func() bool { return far.request(i) })
	}
	return k, nil
}

// Hijack implements [tcpport.Hijacker]. The ID lives on in the socket, so Close leaves it.
func (i *id) Hijack(to tcpport.SocketReceiver) (tcpport.Socket, error) {
	err := i.expect("Hijack", requested, abandoned)
	switch {
	case err != nil:
		return nil, err
	case i.peer.socket == nil:
		return nil, unsupported("bytes for a dialler that awaits an iWARP reply")
	case i.stage == abandoned:
		return nil, errAbandoned
	}
	i.socket, i.hijackedFrom = &socket{id: i, receiver: to}, i.stack
	return i.socket, nil
}

// AdoptSocket implements [tcpport.SocketStack].
func (s socketStack) AdoptSocket(t verbs.Ticket, to tcpport.SocketReceiver) (tcpport.Socket, error) {
	i, err := s.Adopt(t)
	if err != nil {
		return nil, err
	}
	k := i.(*id).socket
	k.receiver = to
	for _, deliver := range k.unread {
		k.arrive(deliver)
	}
	k.unread = nil
	return k, nil
}

func (k *socket) arrive(deliver func()) {
	i := k.id
	s := i.stack
	switch {
	case i.closed:
	case s == nil:
		k.unread = append(k.unread, deliver)
	default:
		s.cmEvents.push(func() {
			if i.stack != s {
				k.arrive(deliver)
			} else if !i.closed {
				deliver()
			}
		})
	}
}

// ended is what a rejection means to a socket.
func (k *socket) ended(reason int, data []byte) {
	var err error = syscall.ECONNREFUSED
	if reason != verbs.RejectNoListener {
		err = io.EOF
	}
	if len(data) > 0 {
		k.receive(append([]byte("MPA ID Rep Frame"), data...))
	}
	k.arrive(func() {
		k.Close()
		k.receiver.Ended(err)
	})
}

func (k *socket) receive(b []byte) { k.arrive(func() { k.receiver.Received(b) }) }

func (k *socket) Addrs() (local, remote netip.AddrPort) { return k.id.local, k.id.remote }

// Send cuts the bytes in two, as TCP may.
func (k *socket) Send(b []byte) error {
	i := k.id
	cut := i.node.fabric.random.IntN(len(b) + 1)
	for _, part := range [][]byte{bytes.Clone(b[:cut]), bytes.Clone(b[cut:])} {
		i.out.carry(len(part), func() bool {
			i.peer.socket.receive(part)
			return true
		})
	}
	return nil
}

func (k *socket) Detach() verbs.Ticket {
	i := k.id
	i.stack.ids, i.stack = without(i.stack.ids, i), nil
	return &ticket{i}
}

func (k *socket) Close() {
	if !k.id.closed {
		k.id.destroy()
	}
}
