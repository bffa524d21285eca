package verbs

import "time"

// CQConfig describes a completion queue.
type CQConfig struct {
	// Depth is clamped to the device's limit.
	Depth int
	// Vector picks the interrupt vector, below Limits.CompletionVectors.
	Vector int
	// Notify runs on the loop once per Arm. It may run inside another call on
	// the provider, so it only notes that the CQ needs polling.
	Notify func()
}

// ArmMode selects the completions that wake an armed CQ.
type ArmMode uint8

// The modes.
const (
	ArmAny ArmMode = iota
	// ArmSolicited wakes for failures and for receives sent with Solicited.
	ArmSolicited
)

// CQ is a completion queue. Overrunning it is fatal and raises CQError.
type CQ interface {
	// Depth is the number of completions that fit.
	Depth() int
	// Poll moves the oldest completions into batch. It fills less than the
	// whole batch only if that empties the queue.
	Poll(batch []Completion) (int, error)
	// Arm asks for one Notify. It covers only later completions, so poll again
	// after it.
	Arm(ArmMode) error
	// Moderate delays Notify until count completions or period have gathered.
	Moderate(count int, period time.Duration) error
	// Close fails while a QP uses the CQ. Notify is not called while it is under way.
	Close(result func(error))
}

// ReceiveQueue takes buffers for incoming messages.
type ReceiveQueue interface {
	// PostReceive queues the requests in order, and returns how many it took.
	// With fewer than all it says why; a full queue wraps ErrQueueFull. A
	// failed QP may refuse them.
	PostReceive([]ReceiveRequest) (int, error)
}

// SRQConfig describes a shared receive queue.
type SRQConfig struct {
	Depth, Segments int
}

// SRQ is a receive queue shared by QPs, which take its buffers in no promised
// order. A QP that fails flushes at most the one buffer that it had taken.
type SRQ interface {
	ReceiveQueue
	// Depth is the number of receives that fit.
	Depth() int
	// SetLimit asks for one SRQLimit event when fewer than n receives remain.
	SetLimit(n int) error
	// Close fails while a QP uses the SRQ. Posted buffers return to the caller
	// without completions.
	Close(result func(error))
}

// QPConfig describes a queue pair.
type QPConfig struct {
	SendCQ, ReceiveCQ CQ
	// SRQ, if not nil, stands in for the QP's own receive queue.
	SRQ SRQ
	// Sizes are clamped to what the device can do.
	Sizes QPSizes
}

// QPSizes are the capacities of a queue pair.
type QPSizes struct {
	SendDepth, ReceiveDepth       int
	SendSegments, ReceiveSegments int
	// Inline is the most bytes that a request with the Inline flag may carry.
	Inline int
}

// QPState is a queue pair's stage of life.
type QPState uint8

// The stages.
const (
	QPInit   QPState = iota // takes receives only
	QPReady                 // connected
	QPFailed                // flushes everything
)

// QPStatus is what querying a queue pair tells.
type QPStatus struct {
	State QPState
	// The Read depths in force.
	InitiatorDepth, ResponderResources int
	// The settings in force; zero on a transport without them.
	ACKTimeout, RetryCount, RNRRetryCount, RNRTimer uint8
}

// QP is a queue pair. It is destroyed with its [ID].
type QP interface {
	ReceiveQueue
	// Number is unique on the device until the QP is destroyed, and may then be
	// reused at once.
	Number() uint32
	// Sizes are those granted, which can be above or below those asked for.
	Sizes() QPSizes
	// PostSend queues the requests in order, and returns how many it took. With
	// fewer than all it says why; a full queue wraps ErrQueueFull. Requests
	// complete in order, and one keeps its slot until its own or a later
	// completion has been polled. Reads beyond the negotiated depth wait their
	// turn, unless that is 0. On a failed QP a request is refused or flushed.
	PostSend([]SendRequest) (int, error)
	// Query reads the QP's state from the device.
	Query() (QPStatus, error)
	// Fail moves the QP to QPFailed. Every unfinished request, signalled or
	// not, then completes with StatusFlushed.
	Fail(result func(error))
}

// ReceiveLimiter is implemented by QPs that can keep a peer from taking more
// than its share of an SRQ.
type ReceiveLimiter interface {
	// AllowReceives lets the QP take n more receives, or fewer if n is negative.
	// From the first call on, a message beyond the allowance ends the connection
	// as if no receive were posted.
	AllowReceives(n int)
}

// ProgressReporter is implemented by QPs that see bytes move inside a request.
// It tells a slow link from a dead peer. Its counts never fall.
type ProgressReporter interface {
	// BytesReceived counts what has been read from the peer since the handshake.
	// It costs no system call.
	BytesReceived() uint64
	// BytesAcknowledged counts what the peer's transport has acknowledged, with
	// the handshake. That goes on for a while after the peer's process has
	// stopped. It may cost a system call.
	BytesAcknowledged() uint64
}

// EarlyReceiver is implemented by IDs whose EventEstablished can be lost when
// the first message overtakes the handshake.
type EarlyReceiver interface {
	// NoteEarlyReceive tells the connection manager that a message has arrived.
	NoteEarlyReceive()
}
