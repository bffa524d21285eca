package rpc

import (
	"context"
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// answer is how a call ended.
type answer struct {
	// buffer, if not nil, takes the place of body.
	body   []byte
	buffer *mux.Buffer
	err    error
}

// own makes the answer outlive the frame that brought it.
func (a *answer) own() {
	if a.buffer == nil && len(a.body) > 0 {
		a.buffer = mux.Copy(a.body)
	}
}

// takeBody returns the reply of Do, which has been appended to into unless it has a buffer.
func (a *answer) takeBody(into []byte) []byte {
	if a.buffer == nil {
		return into
	}
	a.buffer.Join()
	if len(into) == 0 {
		return a.buffer.Bytes
	}
	defer a.buffer.Free()
	return append(into, a.buffer.Bytes...)
}

// receivedLocked takes a message of the server's, and returns an error if that broke the
// protocol. It tells whether the call has finished, and report must follow.
func (k *call) receivedLocked(a *mux.Arrival) (unreported bool, err error) {
	if !k.mayHaveRun && a.Kind != wire.KindFailure {
		return false, errors.New("a call was answered before it had all been sent")
	}
	switch a.Kind {
	case wire.KindReply, wire.KindData:
		if a.Kind == wire.KindData && k.stream == nil {
			return false, misplaced(a.Header)
		}
		err = checkBody("reply", a.Size, k.maxReply)
		if err != nil {
			k.refuseLocked(a, err)
			return false, nil
		}
	case wire.KindFailure, wire.KindHeader, wire.KindTrailer, wire.KindWritten, wire.KindPull, wire.KindBulk:
		if a.Size > wire.MaxHead && a.Partial {
			return false, fmt.Errorf("a message of kind %d has %d bytes", a.Kind, a.Size)
		}
	default:
		return false, misplaced(a.Header)
	}
	switch {
	case a.Partial && a.Kind == wire.KindReply && k.bulkBuffers == nil:
		k.cc.mux.Assemble(a, k.into)
	case a.Partial:
		k.cc.mux.Assemble(a, nil)
	case a.Kind == wire.KindReply || a.Kind == wire.KindFailure:
		return k.answeredLocked(a)
	case a.Kind == wire.KindData:
		k.stream.pipe.storeLocked(a)
	case a.Kind == wire.KindHeader || a.Kind == wire.KindTrailer:
		err = k.metadataLocked(a)
	case k.bulkBuffers == nil:
		err = misplaced(a.Header)
	default:
		err = k.bulkBuffers.receivedLocked(a)
	}
	return false, err
}

// refuseLocked fails a call whose reply is too large, without waiting for the rest of it.
func (k *call) refuseLocked(a *mux.Arrival, cause error) {
	if k.reply.Header == nil && !k.finished {
		// A message implies a header.
		k.reply.Header = Metadata{}
	}
	k.abandonLocked(cause)
	if k.cc != nil && a.Kind == wire.KindReply {
		// The server has finished with the call's memory.
		k.bulkBuffers.endLocked()
	}
}

func (k *call) metadataLocked(a *mux.Arrival) error {
	if k.finished {
		return nil
	}
	into := &k.reply.Trailer
	if a.Kind == wire.KindHeader {
		into = &k.reply.Header
	}
	if *into != nil || a.Kind == wire.KindHeader && k.stream != nil && k.stream.pipe.received {
		return errors.New("a header or a trailer came twice, or late")
	}
	m, _, err := wire.ParseMetadata(a.Body)
	*into = Metadata(m)
	if k.stream != nil {
		k.stream.pipe.wakeLocked(&k.stream.pipe.readable)
	}
	return err
}

// answeredLocked takes a whole Reply or Failure.
func (k *call) answeredLocked(a *mux.Arrival) (unreported bool, err error) {
	got, refused := answer{body: a.Body}, false
	switch {
	case a.Kind == wire.KindFailure:
		failure, err := wire.ParseFailure(a.Header, a.Body)
		if err != nil {
			return false, err
		}
		got, refused = answer{err: errorOf(failure)}, failure.Status.Refused()
	case k.stream == nil:
		got.buffer, a.Buffer = a.Buffer, nil
	case a.Size > 0:
		k.stream.pipe.storeLocked(a)
		got.body = nil
	}
	k.cc.noteAnswerLocked(k, a.Size)
	if k.bulkBuffers != nil {
		k.bulkBuffers.answeredLocked(got, refused)
		return false, nil
	}
	k.finished, k.mayHaveRun, k.answer = true, k.mayHaveRun && !refused, got
	k.detachLocked()
	if k.stream != nil || k.done != nil && k.client.host.Loop().Assisted() {
		k.reportLocked()
		return false, nil
	}
	return true, nil
}

// abandonLocked fails a call that has no answer, unless it has finished.
func (k *call) abandonLocked(cause error) {
	if k.finished || k.bulkBuffers != nil && k.bulkBuffers.answered {
		return
	}
	k.finished = true
	k.unwatchLocked()
	if k.directOn != nil {
		k.directOn.direct.assist.Signal()
	}
	if k.cc != nil {
		k.cc.mux.Drop(&k.flow)
	}
	if k.cc != nil && k.flow.Started() {
		cancel := wire.Header{Kind: wire.KindCancel, ID: k.flow.ID}
		if errors.Is(cause, context.DeadlineExceeded) {
			cancel.Flags = wire.Expired
		}
		k.cc.mux.SendNow(cancel, nil)
	}
	if k.bulkBuffers != nil {
		cause = k.bulkBuffers.abandonLocked(cause)
	} else {
		k.detachLocked()
	}
	k.answer = answer{err: cause}
	k.reportLocked()
}

// reportLocked gives the caller the answer of a call that has finished.
func (k *call) reportLocked() {
	c := k.client
	if k.done == nil {
		k.wakeCaller()
		return
	}
	if k.stream != nil {
		k.stream.endLocked()
	}
	// The application's code, or its tracer's, must not run under the lock.
	k.answer.own()
	c.pending.Add(1)
	c.host.later(func() {
		defer c.pending.Done()
		k.callBack()
	})
}

// report is reportLocked for a call that receivedLocked has finished. Waking a goroutine can
// take a system call, for which the other callers must not wait.
func (k *call) report() {
	if k.done == nil {
		k.wakeCaller()
	} else {
		k.callBack()
	}
}

// wakeCaller tells the caller of Do, who may recycle the call at once.
func (k *call) wakeCaller() {
	l := k.client.host.Loop()
	if k.answer.buffer == nil && k.answer.err == nil {
		k.into = append(k.into, k.answer.body...)
	}
	k.signal <- struct{}{}
	l.Yield()
}

// callBack tells the caller of Go, on the loop or within host.later.
func (k *call) callBack() {
	err := k.conclude(k.answer.err)
	if k.stream != nil {
		return
	}
	h, done, reply, buffer := k.client.host, k.done, k.reply, k.answer.buffer
	if buffer != nil {
		defer buffer.Free()
		buffer.Join()
		k.answer.body = buffer.Bytes
	}
	if err == nil {
		reply.Body = k.answer.body
		k.recycle()
	}
	h.callback(func() { done(reply, err) })
}

func (k *call) failure(cause error) error {
	return &CallError{Method: k.method, MayHaveRun: k.mayHaveRun, Err: cause}
}

// conclude ends the span and the measurement, and gives an error its final form.
func (k *call) conclude(err error) error {
	recordCalled(k.timing, k.method, err)
	if k.client.backend != nil {
		k.client.backend.record(err)
	}
	if err != nil {
		err = k.failure(err)
	}
	endSpan(k.span, err)
	return err
}
