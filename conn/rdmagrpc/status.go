package rdmagrpc

import (
	"cmp"
	"context"
	"errors"
	"net"

	"google.golang.org/genproto/googleapis/rpc/code"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
)

// maxText is how much of a message a RemoteError carries.
const maxText = 4096

// handlerStatus is the status of what a handler returned.
func handlerStatus(err error) *status.Status {
	st, ok := status.FromError(err)
	if ok {
		return st
	}
	return status.FromContextError(err)
}

// encodeStatus puts what a RemoteError has no room for in the trailer.
func encodeStatus(st *status.Status, trailer rpc.Metadata) (*rpc.RemoteError, rpc.Metadata) {
	p := st.Proto()
	// This replaces each byte that is not UTF-8.
	p.Message = string([]rune(p.GetMessage()))
	if len(p.GetDetails()) > 0 {
		details, err := proto.Marshal(p)
		if err == nil {
			delete(trailer, keyDetails)
			trailer = with(trailer, keyDetails, string(details))
		}
	} else if len(p.GetMessage()) > maxText {
		trailer = with(trailer, keyMessage, p.GetMessage())
	}
	return &rpc.RemoteError{Code: uint32(st.Code()), Message: p.GetMessage()}, trailer
}

// refusedError is the status of a call that this end did not let go to the chosen server.
type refusedError struct{ status error }

func (e refusedError) Error() string { return e.status.Error() }

// callStatus returns the status error of a call that failed.
func callStatus(err error, trailer rpc.Metadata) error {
	cause := err
	failure, ok := errors.AsType[*rpc.CallError](err)
	if ok {
		cause = failure.Err
	}
	refused, ok := errors.AsType[refusedError](cause)
	if ok {
		return refused.status
	}
	remote, answered := cause.(*rpc.RemoteError) //nolint:errorlint // Only the direct cause comes from this call's handler.
	if !answered {
		return status.Error(codeOf(cause), cause.Error())
	}
	c, message := codes.Code(remote.Code), remote.Message
	if c == codes.OK {
		c = codes.Unknown
	}
	details := first(trailer, keyDetails)
	if details != "" {
		var p spb.Status
		if proto.Unmarshal([]byte(details), &p) == nil && codes.Code(p.GetCode()) == c {
			return status.ErrorProto(&p)
		}
	}
	return status.Error(c, cmp.Or(first(trailer, keyMessage), message))
}

// codeOf classifies what a client's transport reports.
func codeOf(err error) codes.Code {
	_, lost := errors.AsType[*conn.ClosedError](err)
	switch {
	case lost, errors.Is(err, rpc.ErrNotReady):
		return codes.Unavailable
	case errors.Is(err, context.DeadlineExceeded):
		return codes.DeadlineExceeded
	case errors.Is(err, context.Canceled), errors.Is(err, conn.ErrClosed):
		return codes.Canceled
	case errors.Is(err, rpc.ErrOverloaded), errors.Is(err, conn.ErrMessageSize):
		return codes.ResourceExhausted
	case errors.Is(err, rpc.ErrUnknownMethod):
		return codes.Unimplemented
	case errors.Is(err, net.ErrClosed):
		return codes.Unavailable
	case errors.Is(err, rpc.ErrHandlerPanic), errors.Is(err, conn.ErrInvalid):
		return codes.Internal
	}
	return codes.Unavailable
}

// streamStatus returns the status error that a handler gets from its transport. However
// the client has gone, the call is cancelled.
func streamStatus(err error) error {
	if err == nil {
		return nil
	}
	c := codeOf(err)
	if c == codes.Unavailable {
		c = codes.Canceled
	}
	return status.Error(c, err.Error())
}

// codeName is the name of a code in metrics, where a peer must not be able to make up values.
func codeName(c codes.Code) string {
	if c > codes.Unauthenticated {
		c = codes.Unknown
	}
	return code.Code(c).String()
}

// serverFault reports whether the conventions for RPC count a code as a server's error.
func serverFault(c codes.Code) bool {
	switch c {
	case codes.Unknown, codes.DeadlineExceeded, codes.Unimplemented, codes.Internal, codes.Unavailable, codes.DataLoss:
		return true
	default:
		return c > codes.Unauthenticated
	}
}

// answered reports whether the result of a call came from its handler.
func answered(err error) bool {
	if err == nil {
		return true
	}
	_, remote := errors.AsType[*rpc.RemoteError](err)
	return remote
}
