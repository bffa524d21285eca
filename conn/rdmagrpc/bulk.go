package rdmagrpc

import (
	"context"
	"errors"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
)

// Bulk offers registered memory to the handler of a unary call, beside its messages. A
// pointer to it is a call option, for one call at a time. A stock client ignores it.
type Bulk struct {
	grpc.EmptyCallOption
	// Buffer is memory that the handler may Push into, and its region needs LocalWrite.
	// Source is memory that it may Pull from. Either may be empty.
	Buffer, Source conn.Slice

	written int
	busy    <-chan struct{}
}

// Written returns how far the handler of a call that succeeded has filled Buffer.
func (b *Bulk) Written() int { return b.written }

// Free returns a channel that is closed when no more bytes move into Buffer or out of Source.
// Ask for it after the call has returned. Only a call that has failed can leave it open.
func (b *Bulk) Free() <-chan struct{} {
	if b.busy == nil {
		return alreadyFree
	}
	return b.busy
}

var alreadyFree = func() chan struct{} {
	c := make(chan struct{})
	close(c)
	return c
}()

// offer waits for the memory of an earlier attempt, as when an interceptor repeats a call.
func (b *Bulk) offer(ctx context.Context, call *rpc.Call) error {
	b.written = 0
	select {
	case <-b.Free():
		call.Buffer, call.Source = b.Buffer, b.Source
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

func (b *Bulk) settle(reply *rpc.Reply, err error) {
	inFlight, busy := errors.AsType[*conn.InFlightError](err)
	if busy {
		b.busy = inFlight.Done
	} else if err == nil {
		b.written = reply.Written
	}
}

// CallerBulk is the memory that a handler's caller has offered with a Bulk. It lasts
// until the handler returns, and its errors are statuses. The zero value is no offer: its
// sizes are zero, and Push and Pull fail with FailedPrecondition.
type CallerBulk struct{ request *rpc.Request }

var errNoBulk = status.Error(codes.FailedPrecondition, "the caller has offered no Bulk")

// BulkFromContext returns what the caller has offered, and false if that is nothing, as
// with every call of a stock client.
func BulkFromContext(ctx context.Context) (CallerBulk, bool) {
	c, ok := ctx.Value(callKey{}).(*serverCall)
	if !ok || c.request.BufferSize() == 0 && c.request.SourceSize() == 0 {
		return CallerBulk{}, false
	}
	return CallerBulk{&c.request}, true
}

// BufferSize returns the length of the caller's Buffer.
func (b CallerBulk) BufferSize() int {
	if b.request == nil {
		return 0
	}
	return b.request.BufferSize()
}

// SourceSize returns the length of the caller's Source.
func (b CallerBulk) SourceSize() int {
	if b.request == nil {
		return 0
	}
	return b.request.SourceSize()
}

// Push puts memory into the caller's Buffer at offset, and waits until that memory is free
// again. The caller has the bytes when it has the reply.
func (b CallerBulk) Push(offset int, from ...conn.Slice) error {
	if b.request == nil {
		return errNoBulk
	}
	return streamStatus(b.request.Push(offset, from...))
}

// Pull fills into, whose region needs LocalWrite, from the caller's Source at offset, and
// waits for that. A call has one Pull at a time.
func (b CallerBulk) Pull(offset int, into conn.Slice) error {
	if b.request == nil {
		return errNoBulk
	}
	return streamStatus(b.request.Pull(offset, into))
}
