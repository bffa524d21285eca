package conn

import (
	"bytes"
	"container/list"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Request is a peer's wish to connect. It is to be answered once, from any
// goroutine, within Config.HandshakeTimeout. An answer to one that has been
// answered already, or has lapsed, returns ErrClosed.
type Request struct {
	listener *Listener
	conn     *Conn
	remote   netip.AddrPort
	terms    wire.Terms
	// The peer's Read depths, from our side's view.
	initiatorDepth, responderResources int
	arrived                            time.Time
	answered                           atomic.Bool

	// The loop alone uses these. A refusal is sent if the request ends while it
	// is still open.
	refusal wire.Refusal
	reply   []byte
	open    bool
	// ownWords marks the application's reason, the only kind that a raw peer gets.
	ownWords bool

	// Listener.mu guards these; place is nil unless the request was admitted.
	place       *list.Element
	established bool
}

// RemoteAddr returns the peer's address.
func (r *Request) RemoteAddr() netip.AddrPort { return r.remote }

// PrivateData returns what the peer's Config.PrivateData held. On a raw listener
// the device may have padded it with zeros.
func (r *Request) PrivateData() []byte { return r.terms.Data }

// SetValue is [Conn.SetValue] for the connection that is to be.
func (r *Request) SetValue(v any) { r.conn.SetValue(v) }

// Accept lets the peer in. It gets privateData, or Config.PrivateData for nil.
func (r *Request) Accept(privateData []byte) error {
	cfg := r.listener.cfg
	if err := cfg.checkPrivateData(privateData, wire.MaxWelcomeData); err != nil {
		return err
	}
	reply := cfg.PrivateData
	if privateData != nil {
		reply = bytes.Clone(privateData)
	}
	return r.answer(func() {
		r.reply = reply
		r.conn.fire(fsm.Accept, nil)
	})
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
	return r.answer(func() {
		r.ownWords = refusal.Cause == wire.ByApplication
		r.reject(refusal)
	})
}

func (r *Request) answer(act func()) error {
	if r.answered.Swap(true) || !r.conn.home.loop.Post(act) {
		return ErrClosed
	}
	return nil
}

func (r *Request) reject(refusal wire.Refusal) {
	r.refusal = refusal
	r.conn.fire(fsm.Reject, &RejectedError{Reason: refusal.Reason, Final: refusal.Final, cause: refusal.Cause})
}
