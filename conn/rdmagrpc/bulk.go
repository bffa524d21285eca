package rdmagrpc

import (
	"context"
	"errors"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
)

// Bulk offers registered memory to the handler of a unary call, beside its messages. A
// pointer to it is a call option, for one call at a time.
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

// Free returns, once the call has, a channel that is closed when no more bytes move into
// Buffer or out of Source. Only a call that has failed can leave it open.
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
// until the handler returns, and its errors are statuses.
type CallerBulk struct{ request *rpc.Request }

// BulkFromContext returns what the caller has offered, and false if that is nothing, as
// with every call that a stock server takes.
func BulkFromContext(ctx context.Context) (CallerBulk, bool) {
	c, ok := ctx.Value(callKey{}).(*serverCall)
	if !ok {
		return CallerBulk{}, false
	}
	b := CallerBulk{&c.request}
	return b, b.BufferSize() > 0 || b.SourceSize() > 0
}

// BufferSize returns the length of the caller's Buffer.
func (b CallerBulk) BufferSize() int { return b.request.BufferSize() }

// SourceSize returns the length of the caller's Source.
func (b CallerBulk) SourceSize() int { return b.request.SourceSize() }

// Push is [rpc.Request.Push].
func (b CallerBulk) Push(offset int, from ...conn.Slice) error {
	return streamStatus(b.request.Push(offset, from...))
}

// Pull is [rpc.Request.Pull].
func (b CallerBulk) Pull(offset int, into conn.Slice) error {
	return streamStatus(b.request.Pull(offset, into))
}
