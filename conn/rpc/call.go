package rpc

import (
	"cmp"
	"container/list"
	"context"
	"sync"
	"time"

	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/callmetrics"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// Call describes a call. Only Method is needed.
type Call struct {
	Method string
	// Body is not used after Do, Go or Open has returned.
	Body []byte
	// Metadata is for the handler, and is copied.
	Metadata Metadata
	// Prepare, if not nil, is shown the connection that is to carry the call, and returns
	// what replaces Metadata, or an error that fails the call. It runs on the caller's
	// goroutine, once for each connection that is tried. Go does not take it.
	Prepare func(*conn.Conn) (Metadata, error)
	// ReplyInto is what Do appends the reply to, so that it need not allocate.
	ReplyInto []byte
	// MaxReplySize, if not zero, replaces the client's.
	MaxReplySize int
	// Buffer is memory that the handler may Push into, and its region needs LocalWrite.
	// Source is memory that it may Pull from. Either may be empty, and neither is open to
	// anybody but that server, during that call.
	//
	// They are free again when the call ends, unless the error wraps a
	// *conn.InFlightError, whose Done then tells when.
	Buffer, Source conn.Slice
	// WaitForReady makes the call wait for a connection, until its context ends,
	// where it would fail with ErrNotReady.
	WaitForReady bool
}

// Reply is the answer to a call. Header, Trailer and Conn are also set if a call fails
// after it was sent.
type Reply struct {
	// Body belongs to the caller of Do. With Go it is valid until done returns.
	Body []byte
	// Written is how far the handler has filled Call.Buffer.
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
		return prepared(ctx, c, call, func(call *Call, cc *clientConn) (Reply, error) { return c.do(ctx, call, cc, false) })
	}
	return c.do(ctx, &call, nil, false)
}

func (c *Client) do(ctx context.Context, call *Call, on *clientConn, hidesConn bool) (Reply, error) {
	k := c.newCall(ctx, call, nil)
	k.pinned, k.hidesConn = on, hidesConn
	err := k.begin(call)
	if err != nil {
		return Reply{}, err
	}
	if k.directOn != nil {
		k.directOn.awaitDirectly(ctx, k)
	}
	k.await()
	reply, err := k.reply, k.conclude(k.answer.err)
	if err == nil {
		reply.Body = k.answer.takeBody(k.into)
		k.recycle()
	}
	return reply, err
}

func (k *call) await() {
	ended := k.ctx.Done()
	if ended == nil {
		<-k.signal
		return
	}
	select {
	case <-k.signal:
	case <-ended:
		k.cancel()
		<-k.signal
	}
}

// Go is Do without the wait. Unless it returns an error, done gets the result
// once, on the loop, or elsewhere if that has ended; it must not block.
func (c *Client) Go(ctx context.Context, call Call, done func(Reply, error)) error {
	if done == nil || call.Prepare != nil {
		return &CallError{Method: call.Method, Err: invalid("Go needs a callback, and takes no Prepare")}
	}
	call.ReplyInto = nil
	return c.newCall(ctx, &call, done).begin(&call)
}

// call is a call on its way through a client: in the queue, then on a connection.
type call struct {
	// signal tells Do that reply and answer are set.
	signal chan struct{}
	// small is a buffer that stays with the call, which saves a visit to the pool.
	small *mux.Buffer

	client       *Client
	ctx          context.Context
	method       string
	deadline     time.Time
	waitForReady bool
	// pinned, if not nil, is the only connection that the call may take.
	pinned      *clientConn
	into        []byte
	maxReply    int
	span        trace.Span
	timing      callmetrics.Timing
	bulkBuffers *bulkBuffers
	stream      *ClientStream
	// directOn is the connection that Do may read itself, and entered means that it has yet to
	// leave the loop.
	directOn *clientConn
	entered  bool
	// hidesConn means that the caller never sees Reply.Conn.
	hidesConn bool
	// done is nil for Do.
	done func(Reply, error)

	// Client.mu guards the rest. Until the call has been sent, encoded holds its head, and
	// for Go its body too, in which case copied counts the body, the metadata and the baggage.
	encoded    *mux.Buffer
	head, body []byte
	flags      uint8
	copied     int
	element    *list.Element
	cc         *clientConn
	flow       mux.Call
	watch      *contextWatch
	watchPlace *list.Element
	// Whoever sets finished reports the result.
	mayHaveRun, finished bool
	reply                Reply
	answer               answer
}

const smallBuffer = 256

var calls = sync.Pool{New: func() any { return &call{signal: make(chan struct{}, 1), small: mux.NewBuffer(smallBuffer)} }}

func (c *Client) newCall(ctx context.Context, given *Call, done func(Reply, error)) *call {
	k := calls.Get().(*call)
	k.client, k.ctx, k.method, k.done = c, ctx, given.Method, done
	k.into, k.waitForReady, k.maxReply = given.ReplyInto, given.WaitForReady, min(cmp.Or(given.MaxReplySize, c.cfg.MaxReplySize), wire.MaxBody)
	k.timing = c.metrics.Start()
	return k
}

// recycle is for a call that succeeded, and whose caller has been told.
func (k *call) recycle() {
	if k.bulkBuffers == nil && k.stream == nil {
		*k = call{signal: k.signal, small: k.small}
		calls.Put(k)
	}
}

func (k *call) begin(given *Call) error {
	err := k.encode(given)
	if err == nil {
		// A call of Go may be gone once it is submitted.
		waits := k.done == nil
		err = k.client.submit(k)
		if waits && k.entered {
			k.directOn.direct.assist.Leave()
		}
	}
	if err == nil {
		return nil
	}
	if k.bulkBuffers != nil {
		k.bulkBuffers.memory.release()
	}
	return k.conclude(err)
}

func (k *call) encode(given *Call) error {
	metadataSize, err := given.Metadata.size()
	err = cmp.Or(checkMethod(given.Method), err)
	if err != nil {
		return err
	}
	if given.MaxReplySize < 0 {
		return invalid("MaxReplySize is %d; use 1 or more, or 0 for the client's", given.MaxReplySize)
	}
	head := wire.Call{Metadata: wire.Metadata(given.Metadata), Stream: k.stream != nil}
	if !k.client.cfg.NoTracing {
		k.trace(&head)
	}
	err = k.ctx.Err()
	if err != nil {
		return err
	}
	deadline, limited := k.ctx.Deadline()
	if limited {
		k.deadline, head.Timeout = deadline, time.Until(deadline)
		if head.Timeout <= 0 {
			return context.DeadlineExceeded
		}
	}
	if given.Buffer.Len() != 0 || given.Source.Len() != 0 {
		k.bulkBuffers, err = newBulkBuffers(k, given.Buffer, given.Source)
		if err != nil {
			return err
		}
		head.Buffer, head.Source = k.bulkBuffers.buffer, k.bulkBuffers.source
	}
	const fieldsRoom = 96
	size := len(head.Baggage) + metadataSize
	if k.done != nil && k.stream == nil {
		size += len(given.Body)
		k.copied = size
	}
	err = k.allocate(fieldsRoom + len(given.Method) + size)
	if err != nil {
		return err
	}
	k.head, k.flags = head.Append(k.encoded.Bytes[:0], given.Method)
	k.body = given.Body
	if k.copied > 0 {
		k.body = append(k.head, given.Body...)[len(k.head):]
	}
	return nil
}

// allocate keeps a flood of Go within maxQueuedBytes. A call that will be refused is not
// copied, and one that joins a long queue does not take a pooled buffer of twice its size.
func (k *call) allocate(size int) error {
	const sizeable, longQueue = 2 << 10, maxQueuedBytes / 16
	c, queued := k.client, 0
	if k.copied >= sizeable {
		c.mu.Lock()
		queued = c.copied
		c.mu.Unlock()
	}
	err := checkUnsent(queued, k.copied)
	switch {
	case err != nil:
	case size <= smallBuffer:
		k.encoded = k.small
	case queued > longQueue:
		k.encoded = &mux.Buffer{Bytes: make([]byte, 0, size)}
	default:
		k.encoded = mux.NewBuffer(size)
	}
	return err
}

func (k *call) trace(head *wire.Call) {
	head.Trace = trace.SpanContextFromContext(k.ctx)
	if head.Trace.IsSampled() {
		k.span = k.client.host.startSpan(k.ctx, callmetrics.ClientSpan, k.method, "server", k.client.addr)
		head.Trace = k.span.SpanContext()
	}
	members := baggage.FromContext(k.ctx)
	if members.Len() > 0 {
		head.Baggage = members.String()
	}
}
