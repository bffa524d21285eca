package stream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// network is the Net of every *net.OpError.
const network = "rdma"

var (
	errWriteClosed  = fmt.Errorf("%w: CloseWrite was called", syscall.EPIPE)
	errPeerClosed   = fmt.Errorf("%w: the peer has closed", syscall.EPIPE)
	errPeerDraining = fmt.Errorf("%w: the peer is shutting down", syscall.EPIPE)
	errDraining     = fmt.Errorf("%w: this end is shutting down", net.ErrClosed)
	errTruncated    = &brokenError{errors.New("closed before the end of the stream")}
)

// brokenError is the failure of a connection. It matches what its cause does,
// except the three errors that users of a net.Conn take as harmless.
type brokenError struct{ cause error }

func (e *brokenError) Error() string { return "connection broken: " + e.cause.Error() }

func (e *brokenError) Is(target error) bool {
	switch target {
	case syscall.ECONNRESET:
		return true
	case io.EOF, net.ErrClosed, os.ErrDeadlineExceeded:
		return false
	}
	return errors.Is(e.cause, target)
}

func (e *brokenError) As(target any) bool { return errors.As(e.cause, target) }

func violation(err error) error { return &brokenError{fmt.Errorf("%w: %w", conn.ErrProtocol, err)} }

// translate turns an error of package conn into one of a stream.
func translate(err error) error {
	closed, ok := errors.AsType[*conn.ClosedError](err)
	switch {
	case !ok:
		return err
	case errors.Is(err, reactor.ErrClosed):
		return reactor.ErrClosed
	}
	return &brokenError{closed.Cause}
}

// dialError adds the method that net.OpError.Timeout looks for.
type dialError struct{ error }

func (e dialError) Unwrap() error { return e.error }

func (e dialError) Timeout() bool {
	return errors.Is(e.error, context.DeadlineExceeded) || errors.Is(e.error, os.ErrDeadlineExceeded)
}

func (c *Conn) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: network, Source: c.local, Addr: c.remote, Err: err}
}
