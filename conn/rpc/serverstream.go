package rpc

import "context"

// ServerStream is a handler's end of a stream. One goroutine may send while another
// receives. Answering the request ends it, and a reply's body, unless it is empty, is
// then the last message.
//
// Once the call has been answered or cancelled, its deadline has passed or its
// connection has ended, both methods return the reason.
type ServerStream struct{ pipe *pipe }

// Stream returns the messages of a call that was made with Client.Open, and nil for any
// other. Only an OnGoroutine handler gets such calls.
func (r Request) Stream() *ServerStream {
	if r.pipe == nil {
		return nil
	}
	// Everything but the deadline ends the pipe by itself, and with the exact cause.
	ctx := r.Context()
	_, limited := ctx.Deadline()
	if limited {
		context.AfterFunc(ctx, func() {
			r.pipe.mu.Lock()
			defer r.pipe.mu.Unlock()
			if r.checkLocked() == nil {
				r.task.stopWorkLocked(context.Cause(ctx))
			}
		})
	}
	return &ServerStream{r.pipe}
}

// Send sends a message, and waits until it has left, which the client delays while it is
// too far behind. One of more than 2 GiB is refused with conn.ErrMessageSize.
func (s *ServerStream) Send(message []byte) error { return s.pipe.send(message) }

// Recv waits for the next message, which is valid until Recv is called again. It
// returns io.EOF after the client's CloseSend.
func (s *ServerStream) Recv() ([]byte, error) { return s.pipe.recv() }
