// Package tcpport is what a provider on TCP offers beyond the contract of package verbs: its
// listeners' ports also carry the exchanges of pairing, and clients that know only TCP.
package tcpport

import (
	"net/netip"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// SocketStack is a [verbs.Stack] on TCP, whose listeners' ports can also carry short exchanges
// of bytes, such as those of pairing.
type SocketStack interface {
	// DialSocket connects to a listener; src may be the zero Addr. The listener gets a
	// request, whose private data greet makes from the socket's own address.
	DialSocket(src netip.Addr, dst netip.AddrPort, greet func(local netip.AddrPort) []byte, to SocketReceiver) (Socket, error)
	// AdoptSocket takes over a socket detached from another stack of the same provider. It
	// consumes the ticket, also when it fails.
	AdoptSocket(ticket verbs.Ticket, to SocketReceiver) (Socket, error)
	// CheckDirect gives an error if the route from src to dst is loopback or a tunnel. Src
	// may be the zero Addr.
	CheckDirect(src, dst netip.Addr, result func(error))
}

// Hijacker is a requested [verbs.ID] of a [SocketStack].
type Hijacker interface {
	// Hijack takes the socket of an unanswered request. The ID must still be closed.
	Hijack(to SocketReceiver) (Socket, error)
}

// Socket is a TCP connection on the loop.
type Socket interface {
	Addrs() (local, remote netip.AddrPort)
	// Send fails unless the socket takes all of b at once, as it does the first 8 KiB of
	// its life. A dialler must have received something first.
	Send(b []byte) error
	// Detach gives up the socket for [SocketStack.AdoptSocket].
	Detach() verbs.Ticket
	// Close ends the connection after what was sent, and may be repeated.
	Close()
}

// SocketReceiver gets what arrives on a [Socket] until that is closed or detached.
type SocketReceiver interface {
	// Received gets bytes that are valid during the call.
	Received(b []byte)
	// Ended gets io.EOF or a failure, once. The socket is then closed.
	Ended(err error)
}
