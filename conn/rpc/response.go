package rpc

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// Response is an answer that uses registered memory.
type Response struct {
	// Body is copied, and starts the reply.
	Body []byte
	// Memory follows Body in the reply, and is not copied.
	Memory []conn.Slice
	// Write goes to the start of the caller's Call.Buffer before the reply, as by
	// Request.Push. It must fit Request.BufferSize.
	Write []conn.Slice
	// Done, if not nil, is called once, on the loop, when Memory and Write are
	// free again: also on failure, but not if Respond returns an error.
	Done func(error)
}

// Respond answers with a Response.
func (r Request) Respond(response Response) error {
	memory, memoryErr := holdMemory(response.Memory, 0)
	write, writeErr := holdMemory(response.Write, 0)
	x := &responding{task: r.task, body: bytes.Clone(response.Body), memory: memory, done: response.Done}
	err := cmp.Or(memoryErr, writeErr, checkBody("reply", len(x.body)+memory.size, wire.MaxBody), checkRange("Buffer", 0, write.size, r.BufferSize()))
	if err != nil {
		err = r.failToSend(err)
	} else {
		err = x.begin(&r, write)
	}
	if err != nil {
		memory.release()
		write.release()
	}
	return err
}

// responding is a Response on its way. The reply waits for the Write to finish, because
// memory that cannot be registered fails alone.
type responding struct {
	task   *task
	body   []byte
	memory heldMemory
	done   func(error)
	// The span and the measurement last until the memory is free.
	observation observation
}

func (x *responding) begin(r *Request, write heldMemory) error {
	t, s := x.task, x.task.sc
	s.mu.Lock()
	defer s.mu.Unlock()
	err := r.checkLocked()
	if err != nil {
		return err
	}
	end := t.retireLocked()
	x.observation = end.observation
	if end.cancel != nil {
		end.cancel(ErrAnswered)
	}
	s.server.running.Add(1)
	if write.size > 0 {
		t.pushLocked(0, write, x.written)
	} else {
		write.release()
		x.replyLocked()
	}
	return nil
}

func (x *responding) written(err error) {
	t, s := x.task, x.task.sc
	s.mu.Lock()
	if err == nil && t.interruptionLocked() != nil {
		err = errDropped
	}
	if err == nil {
		x.replyLocked()
	}
	s.mu.Unlock()
	if err != nil {
		x.memory.release()
		x.sent(err)
	}
}

func (x *responding) replyLocked() {
	t, s := x.task, x.task.sc
	if t.written > 0 {
		t.sendWrittenLocked()
	}
	tail := &outflow{transport: &s.transport, call: &t.flow, memory: x.memory, done: x.sent}
	t.answerLocked(&mux.Message{Kind: wire.KindReply, Body: x.body, Tail: tail, TailSize: x.memory.size})
}

// sent runs within host.later.
func (x *responding) sent(err error) {
	t, s := x.task, x.task.sc
	defer s.server.running.Done()
	if err != nil {
		s.mu.Lock()
		err = t.failMemoryLocked(err)
		s.mu.Unlock()
	}
	x.observation.end(err)
	if x.done != nil {
		s.host.callback(func() { x.done(err) })
	}
}

// failMemoryLocked tells the caller that the memory of its reply could not be sent, and
// returns what to tell the handler.
func (t *task) failMemoryLocked(err error) error {
	if t.interruptionLocked() != nil {
		return t.explainLocked(err)
	}
	// A reply that has lost a piece never completes, although the task may have left.
	t.interruptLocked(err)
	t.sendFailureNowLocked(sendFailure(err))
	return err
}

// explainLocked gives the reason why memory was dropped.
func (t *task) explainLocked(err error) error {
	if errors.Is(err, errDropped) && t.interruptionLocked() != nil {
		return t.abandonedLocked()
	}
	return err
}

func checkRange(memory string, offset, size, length int) error {
	if offset < 0 || size > length-offset {
		return fmt.Errorf("%w: %d bytes at offset %d, and the call's %s has %d", conn.ErrMessageSize, size, offset, memory, length)
	}
	return nil
}
