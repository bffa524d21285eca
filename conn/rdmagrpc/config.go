package rdmagrpc

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/stats"

	"github.com/rdmareactor/rdmareactor/conn"
)

// These are gRPC's limits, and a number of calls that stands in for its having none.
const (
	defaultMaxRecv  = 4 << 20
	defaultMaxSend  = math.MaxInt32
	defaultMaxCalls = 1 << 16
)

// ServerConfig takes the place of gRPC's server options. The zero value of every field is
// a good default.
type ServerConfig struct {
	// The first interceptor of each list is the outermost.
	UnaryInterceptors  []grpc.UnaryServerInterceptor
	StreamInterceptors []grpc.StreamServerInterceptor
	// StatsHandlers are told of calls and, on the loop, of connections. With any, the
	// server records no spans or metrics of its own for calls.
	StatsHandlers []stats.Handler
	// UnknownServiceHandler, if not nil, serves every method that is not registered.
	UnknownServiceHandler grpc.StreamHandler
	// Codec, if not nil, is used whichever codec a client names.
	Codec encoding.CodecV2
	// MaxRecvMsgSize is the largest message that is received. Zero means 4 MiB.
	MaxRecvMsgSize int
	// MaxSendMsgSize is the largest that is sent. Zero means 2 GiB.
	MaxSendMsgSize int
	// MaxCalls is how many unary calls one connection may have running, and how many
	// streams beside them; more wait their turn. Zero means 65,536.
	MaxCalls int
	// MaxHeld is how many bytes of messages the server holds for all its clients, beyond
	// which calls fail with ResourceExhausted. It is at least four times MaxRecvMsgSize,
	// and zero means that or 1 GiB.
	MaxHeld int
	// PlainTCP also serves stock gRPC clients on the same port, through grpc-go, with the
	// same services, interceptors, stats handlers, limits and TLS. It is refused beside
	// MaxHeld or Conn.OnRequest, and Conn's other callbacks are not told of such clients.
	PlainTCP bool
	// PlainOptions are further options for that server, such as a keepalive policy.
	PlainOptions []grpc.ServerOption
	// Conn describes the listener and its connections, as for rpc.ServerConfig.
	Conn conn.Config
}

// ClientConfig takes the place of gRPC's dial options. The zero value of every field is a
// good default.
type ClientConfig struct {
	// The first interceptor of each list is the outermost.
	UnaryInterceptors  []grpc.UnaryClientInterceptor
	StreamInterceptors []grpc.StreamClientInterceptor
	// StatsHandlers are as for a server.
	StatsHandlers []stats.Handler
	// CallOptions come before those of each call.
	CallOptions []grpc.CallOption
	// Credentials add their metadata to every call.
	Credentials []credentials.PerRPCCredentials
	// MaxCalls is how many unary calls may be unfinished on each server, and how many
	// streams beside them; more wait their turn. Zero means 65,536.
	MaxCalls int
	// Refresh is how often the servers' names are looked up. Zero means 30 s.
	Refresh time.Duration
	// HealthCheck sends calls only to the servers whose health service says that
	// HealthService is serving, or that have no such service.
	HealthCheck bool
	// HealthService is the name to ask about. Empty means the whole server.
	HealthService string
	// Conn describes each connection, as for rpc.ClientConfig.
	Conn conn.Config
}

func (c *ServerConfig) resolve() error {
	if c.MaxRecvMsgSize < 0 || c.MaxSendMsgSize < 0 {
		return invalid("MaxRecvMsgSize and MaxSendMsgSize cannot be negative")
	}
	if slices.Contains(c.StatsHandlers, nil) {
		return invalid("one of StatsHandlers is nil")
	}
	c.MaxRecvMsgSize, c.MaxSendMsgSize = cmp.Or(c.MaxRecvMsgSize, defaultMaxRecv), cmp.Or(c.MaxSendMsgSize, defaultMaxSend)
	c.MaxCalls = cmp.Or(c.MaxCalls, defaultMaxCalls)
	return errors.Join(c.checkPlain(), checkInterceptors(c.UnaryInterceptors), checkInterceptors(c.StreamInterceptors))
}

func (c *ClientConfig) check() error {
	if slices.Contains(c.Credentials, nil) || slices.Contains(c.StatsHandlers, nil) {
		return invalid("one of Credentials or StatsHandlers is nil")
	}
	if c.HealthService != "" && !c.HealthCheck {
		return invalid("HealthService needs HealthCheck")
	}
	return errors.Join(checkInterceptors(c.UnaryInterceptors), checkInterceptors(c.StreamInterceptors))
}

func checkInterceptors[T grpc.UnaryServerInterceptor | grpc.StreamServerInterceptor | grpc.UnaryClientInterceptor | grpc.StreamClientInterceptor](all []T) error {
	if slices.ContainsFunc(all, func(each T) bool { return each == nil }) {
		return invalid("an interceptor is nil")
	}
	return nil
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", conn.ErrInvalid, fmt.Sprintf(format, args...))
}
