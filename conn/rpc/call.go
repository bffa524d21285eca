package rpc

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// Call describes a call. Only Method is needed.
type Call struct {
	Method string
	// Body is copied before Do or Go returns.
	Body []byte
	// ReplyInto is what Do appends the reply to, so that it need not allocate.
	ReplyInto []byte
	// Buffer, if not empty, is lent to the server for this call, and its handler
	// may Write into it. Its region needs LocalWrite. On a device without windows
	// it needs RemoteWrite, which leaves the whole region open to every peer that
	// has or guesses its key, until the region is released.
	//
	// It is free again when the call ends, unless the error wraps a
	// *conn.InFlightError, whose Done then tells when.
	Buffer conn.Slice
	// WaitForReady makes the call wait for a connection, until its context ends,
	// where it would fail with ErrNotReady.
	WaitForReady bool
}

// Reply is the answer to a call.
type Reply struct {
	// Body belongs to the caller of Do. With Go it is valid until done returns.
	Body []byte
	// Written is how many bytes the handler put at the start of Call.Buffer.
	Written int
	// Conn carried the call, and so is the one on which a descriptor in Body is
	// valid. Its messages belong to this package.
	Conn *conn.Conn
}

// Call is Do of a method and a body.
func (c *Client) Call(ctx context.Context, method string, body []byte) ([]byte, error) {
	reply, err := c.Do(ctx, Call{Method: method, Body: body})
	return reply.Body, err
}

// Do makes a call and waits for its answer, or until ctx ends, which cancels it on
// the server. Every error is a *CallError. In a callback, use Go.
func (c *Client) Do(ctx context.Context, call Call) (Reply, error) {
	k, err := c.begin(ctx, &call, nil)
	if err != nil {
		return Reply{}, err
	}
	if ended := ctx.Done(); ended == nil {
		<-k.signal
	} else {
		select {
		case <-k.signal:
		case <-ended:
			k.cancel(ctx.Err())
			<-k.signal
		}
	}
	reply, err := k.reply, k.err
	if err == nil {
		k.recycle()
	}
	return reply, err
}

// Go is Do without the wait. Unless it returns an error, done gets the result
// once, on the loop, or elsewhere if that has ended; it must not block.
func (c *Client) Go(ctx context.Context, call Call, done func(Reply, error)) error {
	if done == nil {
		return &CallError{Method: call.Method, Err: invalid("Go needs a callback")}
	}
	_, err := c.begin(ctx, &call, done)
	return err
}

func (c *Client) begin(ctx context.Context, given *Call, done func(Reply, error)) (*call, error) {
	k := calls.Get().(*call)
	k.client, k.id, k.method, k.done = c, c.lastID.Add(1), given.Method, done
	k.into, k.waitForReady, k.bodySize = given.ReplyInto, given.WaitForReady, len(given.Body)
	err := k.encode(ctx, given)
	if err == nil {
		err = c.submit(ctx, k)
	}
	if err != nil {
		k.dropFrame()
		return nil, k.conclude(err)
	}
	return k, nil
}

func (k *call) encode(ctx context.Context, given *Call) error {
	if err := checkMethod(given.Method); err != nil {
		return err
	}
	header := wire.Call{ID: k.id, Trace: trace.SpanContextFromContext(ctx)}
	if header.Trace.IsSampled() {
		k.span = k.client.host.startSpan(ctx, trace.SpanKindClient, k.method, k.client.addr)
		header.Trace = k.span.SpanContext()
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	if deadline, ok := ctx.Deadline(); ok {
		if k.deadline, header.Timeout = deadline, time.Until(deadline); header.Timeout <= 0 {
			return context.DeadlineExceeded
		}
	}
	if given.Buffer.Len() != 0 {
		// The descriptor is filled in when there is one.
		k.loan, header.Buffer.Length = &loan{call: k, slice: given.Buffer, free: make(chan struct{})}, 1
	}
	k.frame = newFrame(headerRoom + len(given.Method) + len(given.Body))
	k.frame.bytes = header.Append(k.frame.bytes, given.Method, given.Body)
	return nil
}
