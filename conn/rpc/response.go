package rpc

import (
	"fmt"
	"slices"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// Response is an answer that uses registered memory.
type Response struct {
	// Body is copied, and starts the reply.
	Body []byte
	// Memory follows Body in the reply, and is not copied.
	Memory []conn.Slice
	// Write goes to the start of the caller's Call.Buffer, by RDMA Write, before
	// the reply. It must fit Request.BufferSize.
	Write []conn.Slice
	// Done, if not nil, is called once, on the loop, when Memory and Write are
	// free again: also on failure, but not if Respond returns an error.
	Done func(error)
}

// Respond answers with a Response.
func (r Request) Respond(response Response) error {
	s, written := r.task.session, length(response.Write)
	x := &transfer{
		session: s, id: r.id, header: wire.AppendReply(nil, r.id, uint64(written), response.Body),
		memory: slices.Clone(response.Memory), done: response.Done,
	}
	err := r.checkSize(len(x.header) + length(x.memory))
	if room := r.BufferSize(); err == nil && written > room {
		err = fmt.Errorf("%w: %d bytes to write, and the call's Buffer has %d", conn.ErrMessageSize, written, room)
	}
	if err != nil {
		return r.failToSend(err)
	}

	s.mu.Lock()
	if err := r.checkLocked(); err != nil {
		s.mu.Unlock()
		return err
	}
	first := x.reply()
	if written != 0 {
		first = conn.Op{Kind: conn.OpWrite, Local: slices.Clone(response.Write), Remote: r.task.buffer, Done: x.written}
	}
	end := r.retireLocked()
	// The span and the measurement last as long as the transfer.
	x.end.observation, end.observation = end.observation, observation{}
	err = s.out.post(first)
	s.mu.Unlock()
	end.finish(nil)
	if err != nil {
		x.conclude(err)
	}
	return err
}

func length(all []conn.Slice) (total int) {
	for _, s := range all {
		total += s.Len()
	}
	return total
}

// transfer is a Response on its way. The reply waits for the Write to finish,
// because a Write whose memory cannot be registered fails alone.
type transfer struct {
	session *session
	id      uint64
	header  []byte
	memory  []conn.Slice
	done    func(error)
	end     ending
}

func (x *transfer) reply() conn.Op {
	return conn.Op{Kind: conn.OpSend, Header: x.header, Local: x.memory, Done: x.sent}
}

func (x *transfer) written(err error) {
	if s := x.session; err == nil {
		s.mu.Lock()
		err = s.out.post(x.reply())
		s.mu.Unlock()
	}
	if err != nil {
		x.sent(err)
	}
}

func (x *transfer) sent(err error) {
	if l := x.session.host.Loop(); l.HasGuest() {
		// The callback must run on the loop's own goroutine.
		l.Post(func() { x.sent(err) })
		return
	}
	x.conclude(err)
	if x.done != nil {
		x.session.host.Loop().Guard("a call's callback", func() { x.done(err) }, nil)
	}
}

func (x *transfer) conclude(err error) {
	if err != nil {
		x.session.send(sendFailure(err).Append(nil, x.id))
	}
	x.end.finish(err)
}
