package rpc

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// Handler serves a method. Make one with [OnLoop], [OnWorker] or [OnGoroutine].
type Handler struct {
	serve    func(Request)
	executor executor
}

// executor is what runs a handler.
type executor uint8

const (
	onLoop executor = iota
	onWorker
	onGoroutine
)

// OnLoop runs serve on the connection's loop, which is the fastest way. It must
// not block. With conn.Config.Spread it runs on several loops at once.
func OnLoop(serve func(Request)) Handler { return Handler{serve: serve} }

// OnWorker runs serve on one of the server's workers, where it may block.
func OnWorker(serve func(Request)) Handler { return Handler{serve: serve, executor: onWorker} }

// OnGoroutine runs serve on a goroutine of its own, where it may block for as long as
// it likes and delays no other call. It is the only kind of handler that takes streams.
func OnGoroutine(serve func(Request)) Handler { return Handler{serve: serve, executor: onGoroutine} }

// ServerConfig describes a server. The zero value of every field is a good default.
type ServerConfig struct {
	// Methods maps names, of 1 to 255 bytes, to their handlers.
	Methods map[string]Handler
	// Fallback, if set, serves every other name.
	Fallback Handler
	// MaxRequestSize is the largest body of a request, and the largest message that a
	// stream receives, up to 2 GiB. Zero means 4 MiB.
	MaxRequestSize int
	// MaxCalls is how many calls one connection may have unanswered, and how many
	// streams beside them; more wait at the client. Zero means 4096.
	MaxCalls int
	// MaxHeld is how many bytes the server holds for all its clients, as requests, unread
	// messages and unsent answers. From half of it large messages wait, and beyond it calls
	// fail with ErrOverloaded. It is at least four times MaxRequestSize, and zero means
	// that or 1 GiB.
	MaxHeld int
	// Workers is how many OnWorker handlers run at a time. Zero means 64.
	Workers int
	// MaxQueue is how many calls, with up to 256 MiB of requests, may wait for a
	// worker; more are refused with ErrOverloaded. Zero means 1024, and a
	// negative value none.
	MaxQueue int
	// ConnContext, if not nil, returns the values that the contexts of a connection's
	// calls start with. It is called once for each connection, on the loop.
	ConnContext func(*conn.Conn) context.Context
	// NoMetrics leaves the measuring of calls to a layer above.
	NoMetrics bool
	// Direct shortens calls that come one at a time, by letting the handler's goroutine
	// read and write the connection. Every handler must be OnGoroutine, and the
	// application must start no operations of its own on the connections.
	Direct bool
	// Conn describes the listener and its connections; Spread serves them on
	// several reactors. Of the callbacks, OnRequest, OnOpen, OnResume and OnClose
	// may be set. The private data belongs to this package, so OnRequest accepts
	// with nil, and PrivateData and Raw may not be set.
	Conn conn.Config
}

// ClientConfig describes a client. The zero value of every field is a good default.
type ClientConfig struct {
	// MaxCalls is how many calls may be sent and unanswered, and how many streams beside
	// them; more wait their turn. Go fails with ErrOverloaded when that many are
	// unfinished. Zero means 65,536.
	MaxCalls int
	// MaxReplySize is the largest reply, and the largest message that a stream receives,
	// up to 2 GiB. Zero means 64 MiB.
	MaxReplySize int
	// Metadata, of up to 4 KiB, is sent once on each connection, and is every handler's
	// Request.ConnMetadata.
	Metadata Metadata
	// NoMetrics leaves the measuring of calls to a layer above.
	NoMetrics bool
	// NoTracing leaves their spans to it, and sends neither trace nor baggage.
	NoTracing bool
	// Direct shortens calls of Do that come one at a time, by letting the caller's
	// goroutine read and write the connection. The application must start no operations
	// of its own on Reply.Conn.
	Direct bool
	// Conn describes each connection. PrivateData, Raw and the callbacks other than
	// OnOpen, OnResume and OnClose may not be set. The client always reconnects; NoRetry
	// concerns Dial alone.
	Conn conn.Config
}

// maxQueuedBytes bounds the requests that wait for a worker, and those of
// Client.Go that wait to be sent.
const maxQueuedBytes = 256 << 20

const (
	defaultMaxHeld  = 1 << 30
	maxConnMetadata = 4 << 10
	// The multiplexer keeps a connection's backlog short, so these need only stay out of its way.
	defaultMaxBacklog = mux.MaxFlight
	defaultMaxWindow  = 2 * mux.MaxFlight / (4 << 10)
)

func (c *ServerConfig) resolve() error {
	errs := []error{
		count("MaxRequestSize", &c.MaxRequestSize, 4<<20), count("MaxCalls", &c.MaxCalls, 4096),
		count("Workers", &c.Workers, 64), resolveConn(&c.Conn),
	}
	c.MaxRequestSize, c.MaxQueue = min(c.MaxRequestSize, wire.MaxBody), max(0, cmp.Or(c.MaxQueue, 1024))
	least := 4 * min(c.MaxRequestSize, math.MaxInt/4)
	c.MaxHeld = cmp.Or(c.MaxHeld, max(least, defaultMaxHeld))
	if c.MaxHeld < least {
		errs = append(errs, invalid("MaxHeld is %d; use at least four times MaxRequestSize, which is %d", c.MaxHeld, least))
	}
	for name, handler := range c.Methods {
		errs = append(errs, checkMethod(name))
		if handler.serve == nil {
			errs = append(errs, invalid("method %q has no handler; use OnLoop, OnWorker or OnGoroutine", name))
		} else if c.Direct && handler.executor != onGoroutine {
			errs = append(errs, invalid("Direct needs OnGoroutine handlers, and method %q has another", name))
		}
	}
	if c.Direct && c.Fallback.serve != nil && c.Fallback.executor != onGoroutine {
		errs = append(errs, invalid("Direct needs OnGoroutine handlers, and Fallback is another"))
	}
	return errors.Join(errs...)
}

func (c *ClientConfig) resolve() error {
	if c.Conn.OnRequest != nil {
		return invalid("a client's Conn takes no callbacks but OnOpen, OnResume and OnClose")
	}
	size, err := c.Metadata.size()
	if size > maxConnMetadata {
		err = invalid("Metadata has %d bytes, and a connection takes %d", size, maxConnMetadata)
	}
	c.Metadata = maps.Clone(c.Metadata)
	return errors.Join(err, count("MaxCalls", &c.MaxCalls, 1<<16), count("MaxReplySize", &c.MaxReplySize, 64<<20), resolveConn(&c.Conn))
}

func count(name string, value *int, byDefault int) error {
	if *value < 0 {
		return invalid("%s is %d; use a positive number, or 0 for the default", name, *value)
	}
	*value = cmp.Or(*value, byDefault)
	return nil
}

// minMessageSize leaves room for the frames that are never split.
const minMessageSize = 8 << 10

func resolveConn(c *conn.Config) error {
	c.MaxBacklog, c.MaxWindow = cmp.Or(c.MaxBacklog, defaultMaxBacklog), cmp.Or(c.MaxWindow, defaultMaxWindow)
	switch {
	case c.OnMessage != nil || c.OnWritable != nil || c.OnPeerClose != nil || c.OnPeerDrain != nil || c.OnDialError != nil:
		return invalid("Conn's OnMessage, OnWritable, OnPeerClose, OnPeerDrain and OnDialError belong to package rpc")
	case c.Raw != nil || len(c.PrivateData) > 0:
		return invalid("calls need a managed connection and its private data; leave Conn's Raw and PrivateData unset")
	case c.MaxMessageSize > 0 && c.MaxMessageSize < minMessageSize:
		return invalid("Conn.MaxMessageSize is %d; calls need at least %d", c.MaxMessageSize, minMessageSize)
	}
	return nil
}
