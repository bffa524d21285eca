package verbs

import (
	"log/slog"
	"time"
)

// Host is what a loop offers its provider. Only Post and Logger may be called
// off the loop.
type Host interface {
	// Now reads the loop's clock.
	Now() time.Time
	// Watch calls ready for as long as fd is ready for what is wanted. A call
	// may be spurious. An error or hang-up is reported as all that is wanted.
	Watch(fd int, want Readiness, ready func(Readiness)) (Watch, error)
	// NewTimer returns a stopped timer that runs fire on the loop.
	NewTimer(fire func()) Timer
	// Defer runs fn near the end of this turn, after connections have posted
	// their batches. It does not allocate.
	Defer(fn func())
	// Post runs fn on the loop, and reports false if the loop has ended.
	Post(fn func()) bool
	// Offload runs work on one of the lane's workers, then done on the loop.
	Offload(lane Lane, work, done func())
	// Logger is never nil.
	Logger() *slog.Logger
}

// Readiness is a set of directions in which a descriptor can make progress.
type Readiness uint8

// The directions.
const (
	Readable Readiness = 1 << iota
	Writable
)

// Watch is a descriptor's registration with the loop.
type Watch interface {
	// Want replaces what is watched for; zero suspends the watch.
	Want(Readiness) error
	// Favour tells the loop that input was just read. A spinning loop may then
	// call ready on the chance that there is more, which saves asking first.
	Favour()
	// Stop ends the watch. Call it before closing the descriptor.
	Stop()
}

// Timer is a one-shot timer that can be set again.
type Timer interface {
	// Reset makes the timer fire after d, replacing any earlier setting.
	Reset(d time.Duration)
	// Stop keeps the timer from firing.
	Stop()
}

// Lane names a bounded set of workers. Lanes are apart so that stuck calls of
// one kind starve no other kind.
type Lane uint8

// The lanes.
const (
	// LaneDial is for calls that can wait on a peer, which includes destroying
	// an id whose connect is still pending.
	LaneDial Lane = iota
	// LaneTeardown is for destroying objects.
	LaneTeardown
	// LaneMemory is for registering and deregistering memory.
	LaneMemory
	// LaneLookup is for name lookup.
	LaneLookup
)
