package verbs

import "strconv"

// Opcode is the kind of a work request or completion.
type Opcode uint8

// The opcodes. OpReceive and OpReceiveWrite appear only in completions; the
// latter is a receive that a peer's OpWriteImmediate consumed.
const (
	OpSend Opcode = iota
	OpSendImmediate
	OpSendInvalidate
	OpWrite
	OpWriteImmediate
	OpRead
	OpFetchAdd
	OpCompareSwap
	OpBind
	OpInvalidate
	OpReceive
	OpReceiveWrite
)

// SendFlags modify a send-queue request.
type SendFlags uint8

// The flags.
const (
	// Signalled asks for a completion on success. A failure always has one.
	Signalled SendFlags = 1 << iota
	// Inline copies the bytes during the post.
	Inline
	// Fence holds the request until earlier Reads and atomics have completed.
	Fence
	// Solicited wakes a peer that armed its CQ with ArmSolicited.
	Solicited
)

// SendRequest is one request for a send queue.
type SendRequest struct {
	// ID comes back in the completion.
	ID    uint64
	Op    Opcode
	Flags SendFlags
	// Key is the peer's key for a Read, Write, atomic or OpSendInvalidate, the
	// new key for OpBind and our own key for OpInvalidate.
	Key uint32
	// Segments are the source, or the sink of a Read. An atomic has one of 8
	// bytes, which receives the old value in the host's byte order.
	Segments   []Segment
	RemoteAddr uint64
	// Immediate is in the host's byte order.
	Immediate uint32
	// Operand is what an atomic adds, or swaps in when the value equals Compare.
	Operand, Compare uint64
	Bind             *Binding
	// To is the destination of a datagram.
	To Address
}

// ReceiveRequest is one buffer, possibly scattered, for one incoming message.
type ReceiveRequest struct {
	// ID comes back in the completion.
	ID       uint64
	Segments []Segment
}

// CompletionFlags say which optional fields of a completion are set.
type CompletionFlags uint8

// The flags.
const (
	HasImmediate   CompletionFlags = 1 << iota // Value is immediate data
	HasInvalidated                             // Value is the key that the peer invalidated
	HasRouting                                 // a datagram's header holds routing data
)

// Completion reports a finished request. On failure only ID, Status, QP and
// Vendor are valid.
type Completion struct {
	ID     uint64
	Status Status
	// Op is OpSend for every kind of Send and OpWrite for every kind of Write.
	Op    Opcode
	Flags CompletionFlags
	QP    uint32
	// Bytes is the length of a received message, with a datagram's header.
	Bytes  uint32
	Value  uint32
	Vendor uint32
	// Source is the provider's note of a datagram's sender, for [PD.Sender].
	Source uint64
}

// Err returns a *CompletionError, or nil on success.
func (c Completion) Err() error {
	if c.Status == StatusOK {
		return nil
	}
	return &CompletionError{Status: c.Status, Vendor: c.Vendor}
}

// Status is the outcome of a request, numbered as in enum ibv_wc_status.
type Status uint8

// The statuses that reliable connections and datagrams produce.
const (
	StatusOK                   Status = 0
	StatusLocalLength          Status = 1
	StatusLocalOperation       Status = 2
	StatusLocalProtection      Status = 4
	StatusFlushed              Status = 5
	StatusBind                 Status = 6
	StatusBadResponse          Status = 7
	StatusLocalAccess          Status = 8
	StatusRemoteInvalidRequest Status = 9
	StatusRemoteAccess         Status = 10
	StatusRemoteOperation      Status = 11
	StatusRetryExceeded        Status = 12
	StatusRNRRetryExceeded     Status = 13
	StatusRemoteAbort          Status = 16
	StatusFatal                Status = 19
	StatusResponseTimeout      Status = 20
	StatusGeneral              Status = 21
)

var statusNames = map[Status]string{
	StatusOK:                   "success",
	StatusLocalLength:          "local length error",
	StatusLocalOperation:       "local QP operation error",
	StatusLocalProtection:      "local protection error",
	StatusFlushed:              "flushed",
	StatusBind:                 "window bind error",
	StatusBadResponse:          "bad response",
	StatusLocalAccess:          "local access error",
	StatusRemoteInvalidRequest: "remote invalid request",
	StatusRemoteAccess:         "remote access error",
	StatusRemoteOperation:      "remote operation error",
	StatusRetryExceeded:        "transport retries exceeded",
	StatusRNRRetryExceeded:     "receiver-not-ready retries exceeded",
	StatusRemoteAbort:          "remote abort",
	StatusFatal:                "fatal error",
	StatusResponseTimeout:      "response timeout",
	StatusGeneral:              "general error",
}

func (s Status) String() string {
	name, ok := statusNames[s]
	if ok {
		return name
	}
	return "status " + strconv.Itoa(int(s))
}
