package conn

import (
	"bytes"
	"fmt"
	"net/netip"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Request is a peer's request to connect. It is to be answered once, from any
// goroutine, within Config.HandshakeTimeout. An answer to one that has been
// answered already, or has lapsed, returns ErrClosed.
type Request struct{ conn *Conn }

// RemoteAddr returns the peer's address.
func (r *Request) RemoteAddr() netip.AddrPort { return r.conn.request.Remote }

// PrivateData returns what the peer's Config.PrivateData held. On a raw listener
// the device may have padded it with zeros.
func (r *Request) PrivateData() []byte { return r.conn.request.Terms.Data }

// SetValue is [Conn.SetValue] for the connection that is to be.
func (r *Request) SetValue(v any) { r.conn.SetValue(v) }

// Accept lets the peer in. It gets privateData, or Config.PrivateData for nil.
func (r *Request) Accept(privateData []byte) error {
	cfg := r.conn.cfg
	err := cfg.checkPrivateData(privateData, wire.MaxWelcomeData)
	if err != nil {
		return err
	}
	reply := cfg.PrivateData
	if privateData != nil {
		reply = bytes.Clone(privateData)
	}
	return r.conn.request.Admit(reply)
}

// Reject refuses the peer for good. Its dial ends with a *RejectedError that
// carries the reason, of up to 128 bytes.
func (r *Request) Reject(reason string) error {
	return r.refuse(wire.Refusal{Cause: wire.ByApplication, Final: true, Reason: reason})
}

// RejectForNow is Reject, but the peer's dial keeps trying.
func (r *Request) RejectForNow(reason string) error {
	return r.refuse(wire.Refusal{Cause: wire.ByApplication, Reason: reason})
}

func (r *Request) refuse(refusal wire.Refusal) error {
	if len(refusal.Reason) > wire.MaxReason {
		return fmt.Errorf("%w: the reason has %d bytes; shorten it to %d", verbs.ErrPrivateDataSize, len(refusal.Reason), wire.MaxReason)
	}
	return r.conn.request.Refuse(refusal)
}
