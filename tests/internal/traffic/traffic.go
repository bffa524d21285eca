//go:build linux

// Package traffic has a server and a client for each layer that is built on conn. The
// clients use the layer's features side by side, and verify every byte.
package traffic

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// MaxSize is the most bytes in one exchange.
const MaxSize = 150_000

// ErrCorrupt is wrapped by the errors that no failure of a link or a peer excuses.
var ErrCorrupt = errors.New("wrong bytes")

// Layer is one way to use connections.
type Layer struct {
	Name string
	// Serve starts a server, which ends with its reactor. DialPlain needs plainTCP.
	Serve func(r *reactor.Reactor, addr string, cfg conn.Config, plainTCP bool) (Server, error)
	Dial  DialFunc
	// DialPlain, if not nil, is a client that knows only TCP. It uses only the config's TLS.
	DialPlain DialFunc
}

// DialFunc connects a client. The context bounds only that.
type DialFunc func(ctx context.Context, r *reactor.Reactor, addr string, cfg conn.Config) (Client, error)

// Server is a layer's running server.
type Server struct {
	Addr     string
	Shutdown func(context.Context) error
}

// Client is for one goroutine.
type Client interface {
	// Exchange takes bytes to the server and back. The client stays usable after an
	// error only if Cancelled reports so.
	Exchange(ctx context.Context, b []byte) error
	Close() error
}

// Layers lists them all.
var Layers = [...]Layer{
	{"streams", serveStreams, dialStream, dialPlainStream},
	{"calls", serveCalls, dialCalls, nil},
	{"gRPC", serveGRPC, dialGRPC, dialPlainGRPC},
	{"transfers", serveTransfers, dialTransfers, nil},
}

// Named returns one of the Layers.
func Named(name string) Layer {
	return Layers[slices.IndexFunc(Layers[:], func(l Layer) bool { return l.Name == name })]
}

// Payload fills a part of buffer, which has MaxSize bytes. Half of the parts are tiny.
func Payload(source *rand.ChaCha8, buffer []byte) []byte {
	random := rand.New(source)
	b := buffer[:1+random.IntN([]int{100, 100, 5000, MaxSize}[random.IntN(4)])]
	_, _ = source.Read(b)
	return b
}

// compare judges an echo, unless that has failed.
func compare(what string, sent, got []byte, err error) error {
	switch {
	case err != nil:
		return fmt.Errorf("%s: %w", what, err)
	case !bytes.Equal(got, sent):
		return fmt.Errorf("%w: %s returned %d for %d", ErrCorrupt, what, len(got), len(sent))
	}
	return nil
}

// together runs two things at once.
func together(first, second func() error) error {
	result := make(chan error)
	go func() { result <- first() }()
	return errors.Join(second(), <-result)
}

// Cancelled reports whether an exchange has failed only because its context was cancelled.
func Cancelled(err error) bool {
	joined, ok := err.(interface{ Unwrap() []error })
	if ok {
		return !slices.ContainsFunc(joined.Unwrap(), func(err error) bool { return !Cancelled(err) })
	}
	cancelled := errors.Is(err, context.Canceled) || status.Code(err) == codes.Canceled
	return cancelled && !errors.Is(err, transfer.ErrInDoubt)
}
