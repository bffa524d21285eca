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
	// Metadata is for the handler, and is copied too.
	Metadata Metadata
	// Prepare, if not nil, is shown the connection that is to carry the call, and returns
	// what replaces Metadata, or an error that fails the call. It runs on the caller's
	// goroutine, once for each connection that is tried. Go does not take it.
	Prepare func(*conn.Conn) (Metadata, error)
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

// Reply is the answer to a call. Header, Trailer and Conn are also set if a call fails
// after it was sent.
type Reply struct {
	// Body belongs to the caller of Do. With Go it is valid until done returns.
	Body []byte
	// Written is how many bytes the handler put at the start of Call.Buffer.
	Written int
	// Conn carried the call, and so is the one on which a descriptor in Body is
	// valid. Its messages belong to this package.
	Conn *conn.Conn
	// Header and Trailer are the metadata that the handler sent, if any.
	Header, Trailer Metadata
}

// Call is Do of a method and a body. On a client that is used in no other way, calls that
// come one at a time are faster, as with ClientConfig.Direct.
func (c *Client) Call(ctx context.Context, method string, body []byte) ([]byte, error) {
	reply, err := c.do(ctx, &Call{Method: method, Body: body}, nil, true)
	return reply.Body, err
}

// Do makes a call and waits for its answer, or until ctx ends, which cancels it on
// the server. Every error is a *CallError. In a callback, use Go.
func (c *Client) Do(ctx context.Context, call Call) (Reply, error) {
	if call.Prepare != nil {
		return prepared(ctx, c, call, func(call *Call, l *link) (Reply, error) { return c.do(ctx, call, l, false) })
	}
	return c.do(ctx, &call, nil, false)
}

func (c *Client) do(ctx context.Context, call *Call, on *link, hidesConn bool) (Reply, error) {
	k := c.newCall(call, nil)
	k.pinned, k.hidesConn = on, hidesConn
	err := k.begin(ctx, call)
	if err != nil {
		return Reply{}, err
	}
	if k.directOn != nil {
		k.directOn.awaitDirectly(ctx, k)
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
	reply, err := k.reply, k.conclude(k.err)
	if err == nil {
		k.recycle()
	}
	return reply, err
}

// Go is Do without the wait. Unless it returns an error, done gets the result
// once, on the loop, or elsewhere if that has ended; it must not block.
func (c *Client) Go(ctx context.Context, call Call, done func(Reply, error)) error {
	if done == nil || call.Prepare != nil {
		return &CallError{Method: call.Method, Err: invalid("Go needs a callback, and takes no Prepare")}
	}
	return c.newCall(&call, done).begin(ctx, &call)
}

func (c *Client) newCall(given *Call, done func(Reply, error)) *call {
	k := calls.Get().(*call)
	k.client, k.id, k.method, k.done = c, c.lastID.Add(1), given.Method, done
	k.into, k.waitForReady, k.bodySize = given.ReplyInto, given.WaitForReady, len(given.Body)
	k.timing = c.metrics.Start()
	return k
}

func (k *call) begin(ctx context.Context, given *Call) error {
	err := k.encode(ctx, given)
	if err == nil {
		// A call of Go may be gone once it is submitted.
		waits := k.done == nil
		if err = k.client.submit(ctx, k); waits && k.entered {
			k.directOn.direct.guest.Leave()
		}
	}
	if err != nil {
		k.dropFrame()
		return k.conclude(err)
	}
	return nil
}

func (k *call) encode(ctx context.Context, given *Call) error {
	if err := checkMethod(given.Method); err != nil {
		return err
	}
	metadataSize, err := given.Metadata.size()
	if err != nil {
		return err
	}
	header := wire.Call{ID: k.id, Trace: trace.SpanContextFromContext(ctx), Metadata: wire.Metadata(given.Metadata), Stream: k.stream != nil}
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
	k.frame = k.small
	if size := headerRoom + metadataSize + len(given.Method) + len(given.Body); size > smallFrame {
		k.frame = newFrame(size)
	}
	k.frame.bytes = header.Append(k.frame.bytes[:0], given.Method, given.Body)
	return nil
}
