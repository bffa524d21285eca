package verbs

import (
	"errors"
	"fmt"
	"syscall"
)

// Errors to test for with errors.Is. Providers wrap them with the particulars.
var (
	// ErrNoDevice means that the machine has no RDMA device at all.
	ErrNoDevice = errors.New("no RDMA device")
	// ErrLockedMemory means that registering memory or creating a queue would
	// pass RLIMIT_MEMLOCK.
	ErrLockedMemory = errors.New("locked-memory limit reached (raise it with ulimit -l or LimitMEMLOCK=)")
	// ErrPrivateDataSize means that private data does not fit the handshake.
	ErrPrivateDataSize = errors.New("private data too large")
	// ErrQueueFull means that a work queue has no free slot.
	ErrQueueFull = errors.New("work queue full")
	// ErrAccess matches every error that reports a wrong key, a range out of
	// bounds or a missing right, at either end.
	ErrAccess = errors.New("memory access refused")
)

// InfiniBand's reasons for EventRejected.
const (
	RejectTimeout    = 4
	RejectNoListener = 8
	RejectStale      = 10
	RejectByPeer     = 28
)

var rejectReasons = map[int]string{
	RejectTimeout:    "the peer gave up",
	RejectNoListener: "no listener on that port",
	RejectStale:      "stale connection",
	RejectByPeer:     "refused by the peer",
}

// CMError is a failure that the connection manager reported. It unwraps to its
// cause or errno, and a dial that found no listener to syscall.ECONNREFUSED on
// every transport.
type CMError struct {
	Event  EventKind
	Status int
	Cause  error
}

func (e *CMError) Error() string {
	reason, known := rejectReasons[e.Status]
	switch {
	case e.Cause != nil:
		return fmt.Sprintf("%v: %v", e.Event, e.Cause)
	case e.Status < 0:
		return fmt.Sprintf("%v, status %d: %v", e.Event, e.Status, e.Unwrap())
	case e.Event == EventRejected && known:
		return fmt.Sprintf("%v, status %d: %s", e.Event, e.Status, reason)
	case e.Status > 0:
		return fmt.Sprintf("%v, status %d", e.Event, e.Status)
	}
	return e.Event.String()
}

func (e *CMError) Unwrap() error {
	switch {
	case e.Cause != nil:
		return e.Cause
	case e.Status < 0:
		return syscall.Errno(-e.Status)
	case e.Event == EventRejected && e.Status == RejectNoListener:
		return syscall.ECONNREFUSED
	}
	return nil
}

// CompletionError is a failed work request.
type CompletionError struct {
	Status Status
	// Vendor is the device's own code for the failure.
	Vendor uint32
}

func (e *CompletionError) Error() string {
	return fmt.Sprintf("work request failed: %v (status %d, vendor code %#x)", e.Status, uint8(e.Status), e.Vendor)
}

// Is matches ErrAccess for the statuses that report a protection fault.
func (e *CompletionError) Is(target error) bool {
	return target == ErrAccess &&
		(e.Status == StatusLocalProtection || e.Status == StatusLocalAccess || e.Status == StatusRemoteAccess)
}

// DeviceError is an asynchronous event that ended a connection.
type DeviceError struct {
	Device string
	Event  DeviceEventKind
}

func (e *DeviceError) Error() string { return fmt.Sprintf("%s: %v", e.Device, e.Event) }

// Is matches ErrAccess when the peer's request was refused.
func (e *DeviceError) Is(target error) bool { return target == ErrAccess && e.Event == QPAccessError }

// TerminateError is an iWARP Terminate message (RFC 5040, section 4.8).
type TerminateError struct {
	// FromPeer tells a message that we received from one that we sent.
	FromPeer          bool
	Layer, Type, Code uint8
	// Reason spells out the three numbers.
	Reason string
	// Control is the message's first word as it was on the wire.
	Control [4]byte
}

func (e *TerminateError) Error() string {
	who := "sent"
	if e.FromPeer {
		who = "received"
	}
	return fmt.Sprintf("iWARP Terminate %s: %s (%d/%d/%d)", who, e.Reason, e.Layer, e.Type, e.Code)
}

// Is matches ErrAccess for RDMAP protection errors and DDP tagged-buffer errors.
func (e *TerminateError) Is(target error) bool {
	return target == ErrAccess && e.Layer <= 1 && e.Type == 1
}
