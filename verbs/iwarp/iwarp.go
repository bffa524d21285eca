// Package iwarp is the embedded provider: iWARP (MPA, DDP and RDMAP over TCP)
// in pure Go, which needs no device, no cgo and no privileges. It talks to
// other iWARP stacks, such as the Linux siw driver, and not to RoCE or
// InfiniBand. Its datagrams travel over UDP and reach only this provider.
//
// Sockets sit in the caller's loop, so a connection has no goroutine and, while
// idle, no buffer.
package iwarp

import (
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// Provider is the embedded provider. Its zero value is a good default.
type Provider struct {
	// CRC asks for a CRC32c on every frame. False leaves the choice to the
	// peer: the CRC is on if either side asks.
	CRC bool
	// Revision1 dials with MPA revision 1, for peers that know no other. Read
	// depths are then not negotiated. Listeners always answer in the dialler's
	// revision.
	Revision1 bool
	// PeerToPeer dials in the peer-to-peer mode of revision 2, for peers that
	// insist on it. Either side may send first without it too. Never set it for a
	// peer on siw, whose kernel crashes if such a dial is given up half way.
	PeerToPeer bool
	// SendFirstAfter lets an accepted connection send after this long although
	// its dialler, which did not ask for peer-to-peer mode, has sent nothing.
	// Programs such as ucmatose on siw need it; 100 ms is a good start. Zero
	// waits for the dialler, as RFC 5044 requires.
	SendFirstAfter time.Duration
}

// Name returns "iwarp". It may be called anywhere.
func (Provider) Name() string { return "iwarp" }

// Open starts the provider on the host's loop, where it must be called. On
// other systems than Linux its error wraps [errors.ErrUnsupported].
func (p Provider) Open(host verbs.Host, sink verbs.Sink) (verbs.Stack, error) {
	return open(p, host, sink)
}
