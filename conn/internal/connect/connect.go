// Package connect turns a name into an established queue pair, and a port into
// accepted ones: lookup, resolution, the handshake, races, retries and a listener's
// limits. It raises the events of its owner's state machine, and knows nothing of
// messages. Everything here is for the loop alone, unless a comment says otherwise.
package connect

import (
	"net"
	"time"

	"github.com/cenkalti/backoff/v4"
	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn/internal/endpoint"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Config is the part of conn.Config that concerns this package, with its defaults
// filled in. It never changes.
type Config struct {
	PrivateData []byte
	// QPConfig has a Raw for a raw connection. Without a Depth, its lists come from the
	// owner's Scatter.
	endpoint.QPConfig
	MaxMessageSize, ReadDepth int
	HandshakeTimeout          time.Duration
	HeartbeatTimeout          time.Duration
	Options                   verbs.IDOptions
	RetryCount, RNRRetryCount uint8
	TLS, Resumable, Immediate bool

	Source             string
	Resolver           *net.Resolver
	Backoff            func() backoff.BackOff
	NoRetry, Reconnect bool
	HealthyAfter       time.Duration

	MaxConns, MaxHandshakes int
	Plain                   *PlainConfig
}

// Owner is a connection's state machine.
type Owner interface {
	State() fsm.State
	Fire(fsm.Event, error)
	// Stopped returns why the application wants no connection any more, or nil.
	Stopped() error
	// Lost says that the link has failed. It may be said in any state, and often.
	Lost(cause error)
	// Disconnected says that an established link has, and perhaps why.
	Disconnected(cause error)
	// Rejection returns the application's error for a listener's refusal.
	Rejection(wire.Refusal) error
	// Scatter asks the application for the receives of a raw connection.
	Scatter() [][]endpoint.Slice
	// Use replaces the link that a dialling connection holds.
	Use(*Link)
	// SpanContext identifies the dial to the peer.
	SpanContext() trace.SpanContext
}

// Network is what the dials and listeners of one reactor share.
type Network struct {
	engine *engine.Engine
	loop   *loop.Loop
	queues *endpoint.Shared

	destinations map[destinationKey]*sharedDestination
	lookups      map[query]*lookup
	recoveries   map[recoveryKey]*recovery
	fallbacks    fallbacks
	// unbinding counts the listeners whose ports are not yet free, and afterUnbind
	// holds the new ones that wait for that.
	unbinding   int
	afterUnbind []func()
}

// NetworkOf returns an engine's network. It may be called anywhere.
func NetworkOf(e *engine.Engine) *Network { return engine.Local(e, newNetwork) }

func newNetwork(e *engine.Engine) *Network {
	return &Network{
		engine: e, loop: e.Loop(),
		queues:       endpoint.SharedOf(e),
		destinations: map[destinationKey]*sharedDestination{},
		lookups:      map[query]*lookup{},
		recoveries:   map[recoveryKey]*recovery{},
	}
}
