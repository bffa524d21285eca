package rpc

import (
	"context"
	"fmt"
	"io"

	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// ServerStream is a handler's end of a stream. One goroutine may send while another
// receives. Answering the request ends it, and a reply's body, unless it is empty, is
// then the last message.
//
// Once the call has been answered or cancelled, its deadline has passed or its
// connection has ended, both methods return the reason.
type ServerStream struct {
	ctx  context.Context
	pipe *pipe
}

// Stream returns the messages of a call that was made with Client.Open, and nil for any
// other. Only an OnGoroutine handler gets such calls.
func (r Request) Stream() *ServerStream {
	if r.pipe == nil {
		return nil
	}
	ctx := context.Background()
	// Everything else that ends the call ends its pipe, and with the exact cause.
	if _, ok := r.Context().Deadline(); ok {
		ctx = r.Context()
	}
	return &ServerStream{ctx, r.pipe}
}

// Send sends a copy of a message, and waits while the client is too far behind. A
// message that is too large is refused with conn.ErrMessageSize, and the stream goes on.
func (s *ServerStream) Send(message []byte) error {
	if s.ctx.Err() != nil {
		return context.Cause(s.ctx)
	}
	return s.explain(s.pipe.send(s.ctx, message))
}

// Recv waits for the next message, which is valid until Recv is called again. It
// returns io.EOF after the client's CloseSend.
func (s *ServerStream) Recv() ([]byte, error) {
	message, err := s.pipe.recv(s.ctx)
	return message, s.explain(err)
}

func (s *ServerStream) explain(err error) error {
	if err != nil && err == s.ctx.Err() { //nolint:errorlint // The pipe returns this very value.
		return context.Cause(s.ctx)
	}
	return err
}

func (s *session) newPipeLocked(id uint64) *pipe {
	p := &pipe{out: &s.out, hold: s.hold, maxSend: s.maxMessage - wire.HeaderSize}
	p.init(s.host, &s.mu, id)
	s.streams++
	return p
}

// endStreamLocked is for a task that leaves the session's table, stream or not.
func (t *task) endStreamLocked(cause error) {
	if t.pipe != nil {
		t.session.streams--
		t.pipe.discardLocked()
		t.pipe.endLocked(cause, cause)
		t.pipe = nil
	}
}

// continued takes a Data, End or Credit frame, and returns an error if the client broke
// the protocol.
func (s *session) continued(h wire.Header, rest []byte) (err error) {
	var failure wire.Failure
	s.mu.Lock()
	switch t, limit := s.tasks[h.ID], s.server.cfg.MaxRequestSize; {
	case t == nil:
		// The answer is on its way.
	case t.pipe == nil:
		err = fmt.Errorf("a frame of kind %d came for a call that is not a stream", h.Kind)
	case h.Kind == wire.KindCredit:
		err = t.pipe.creditedLocked(rest)
	case h.Kind == wire.KindEnd:
		t.pipe.endLocked(io.EOF, nil)
	case len(rest) > limit:
		failure = wire.Failure{Status: wire.ReplyTooLarge, Text: requestTooLarge(len(rest), limit)}
	case !s.hasRoomFor(len(rest)):
		failure = wire.Failure{Status: wire.Exhausted, Text: tooMuchHeld}
	default:
		err = t.pipe.arrivedLocked(rest)
	}
	s.mu.Unlock()
	if failure.Status != 0 {
		s.cutShort(h.ID, failure, errorOf(failure))
	}
	return err
}
