package conn

import (
	"context"
	"errors"

	"github.com/rdmareactor/rdmareactor/conn/internal/endpoint"
)

// Send copies a message, and never waits. It takes the whole message whenever the
// backlog is below Config.MaxBacklog, and otherwise returns ErrBacklogFull. An
// accepted connection delivers only while that is so, and OnMessage can always
// answer with one message, even if another goroutine fills the backlog meanwhile.
func (c *Conn) Send(message []byte) error { return c.backlog.Send(message) }

// SendWait is Send, but waits while the backlog is full.
func (c *Conn) SendWait(ctx context.Context, message []byte) error {
	return c.whenRoom(ctx, func() error { return c.Send(message) })
}

func (c *Conn) whenRoom(ctx context.Context, try func() error) error {
	for {
		err := try()
		if !errors.Is(err, ErrBacklogFull) {
			return err
		}
		room := c.backlog.Room()
		if room != nil {
			err := c.shared.loop.Await(ctx, room)
			if err != nil {
				return err
			}
		}
	}
}

// wait is a goroutine's wait for an op.
type wait struct {
	claim endpoint.Claim
	done  chan struct{}
	err   error
}

func (w *wait) finish(err error) {
	w.err = err
	close(w.done)
}

// await posts an op, once there is room, and waits for it to call done.
func (c *Conn) await(ctx context.Context, post func(claim *endpoint.Claim, done func(error)) error) error {
	ctxErr := ctx.Err()
	if ctxErr != nil {
		return ctxErr
	}
	w := &wait{done: make(chan struct{})}
	err := c.whenRoom(ctx, func() error { return post(&w.claim, w.finish) })
	if err != nil {
		return err
	}
	err = c.shared.loop.Await(ctx, w.done)
	if err == nil {
		return w.err
	}
	if !w.claim.Take() {
		return &InFlightError{Err: err, Done: w.done}
	}
	c.shared.loop.Post(func() { c.backlog.Withdraw(&w.claim) })
	return err
}
