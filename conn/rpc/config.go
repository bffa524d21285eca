package rpc

import (
	"cmp"
	"context"
	"errors"
	"math"

	"github.com/rdmareactor/rdmareactor/conn"
)

// Handler serves a method. Make one with [OnLoop], [OnWorker] or [OnGoroutine].
type Handler struct {
	serve func(Request)
	place place
}

// place is where a handler runs.
type place uint8

const (
	onLoop place = iota
	onWorker
	onGoroutine
)

// OnLoop runs serve on the connection's loop, which is the fastest way. It must
// not block. With conn.Config.Spread it runs on several loops at once.
func OnLoop(serve func(Request)) Handler { return Handler{serve: serve} }

// OnWorker runs serve on one of the server's workers, where it may block.
func OnWorker(serve func(Request)) Handler { return Handler{serve: serve, place: onWorker} }

// OnGoroutine runs serve on a goroutine of its own, where it may block for as long as
// it likes and delays no other call. It is the only kind of handler that takes streams.
func OnGoroutine(serve func(Request)) Handler { return Handler{serve: serve, place: onGoroutine} }

// ServerConfig describes a server. The zero value of every field is a good default.
type ServerConfig struct {
	// Methods maps names, of 1 to 255 bytes, to their handlers.
	Methods map[string]Handler
	// Fallback, if set, serves every other name.
	Fallback Handler
	// MaxRequestSize is the largest body of a request, and the largest message that a
	// stream receives. Zero means 4 MiB.
	MaxRequestSize int
	// MaxCalls is how many calls one connection may have unanswered, and how many
	// streams beside them; more are refused with ErrOverloaded. Zero means 4096.
	MaxCalls int
	// MaxHeld is how many bytes the OnGoroutine handlers of all connections may hold, as
	// requests and unread messages; more calls are refused with ErrOverloaded. Zero means
	// 1 GiB, or four times MaxRequestSize if that is more.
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
	// MaxCalls is how many calls may be unfinished, sent or not, and how many streams
	// beside them; more fail with ErrOverloaded. Zero means 65,536.
	MaxCalls int
	// NoMetrics leaves the measuring of calls to a layer above.
	NoMetrics bool
	// Direct shortens calls of Do that come one at a time, by letting the caller's
	// goroutine read and write the connection. The application must start no operations
	// of its own on Reply.Conn.
	Direct bool
	// Conn describes each connection. PrivateData, Raw and the callbacks other than
	// OnResume may not be set. The client always reconnects; NoRetry concerns Dial alone.
	Conn conn.Config
}

// maxQueuedBytes bounds the requests that wait for a worker, and those of
// Client.Go that wait to be sent.
const maxQueuedBytes = 256 << 20

func (c *ServerConfig) resolve() error {
	errs := []error{
		count("MaxRequestSize", &c.MaxRequestSize, 4<<20), count("MaxCalls", &c.MaxCalls, 4096),
		count("Workers", &c.Workers, 64), checkConn(&c.Conn),
	}
	errs = append(errs, count("MaxHeld", &c.MaxHeld, max(1<<30, 4*min(c.MaxRequestSize, math.MaxInt/4))))
	c.MaxQueue = max(0, cmp.Or(c.MaxQueue, 1024))
	for name, handler := range c.Methods {
		if errs = append(errs, checkMethod(name)); handler.serve == nil {
			errs = append(errs, invalid("method %q has no handler; use OnLoop, OnWorker or OnGoroutine", name))
		} else if c.Direct && handler.place != onGoroutine {
			errs = append(errs, invalid("Direct needs OnGoroutine handlers, and method %q has another", name))
		}
	}
	if c.Direct && c.Fallback.serve != nil && c.Fallback.place != onGoroutine {
		errs = append(errs, invalid("Direct needs OnGoroutine handlers, and Fallback is another"))
	}
	return errors.Join(errs...)
}

func (c *ClientConfig) resolve() error {
	if c.Conn.OnOpen != nil || c.Conn.OnClose != nil || c.Conn.OnRequest != nil {
		return invalid("a client's Conn takes no callbacks but OnResume; use Ready or WaitReady")
	}
	return errors.Join(count("MaxCalls", &c.MaxCalls, 1<<16), checkConn(&c.Conn))
}

func count(name string, value *int, byDefault int) error {
	if *value < 0 {
		return invalid("%s is %d; use a positive number, or 0 for the default", name, *value)
	}
	*value = cmp.Or(*value, byDefault)
	return nil
}

// minMessageSize leaves room for any frame but a call's or a reply's body.
const minMessageSize = 8 << 10

func checkConn(c *conn.Config) error {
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
