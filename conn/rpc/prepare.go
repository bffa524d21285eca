package rpc

import (
	"context"
	"errors"
)

// prepared makes a call that has Prepare, on the connection that Prepare was shown.
func prepared[T any](ctx context.Context, c *Client, call Call, try func(*Call, *clientConn) (T, error)) (T, error) {
	var none T
	wait := call.WaitForReady
	call.WaitForReady = false
	for {
		cc, err := c.readyConn(ctx, wait)
		if err == nil {
			call.Metadata, err = call.Prepare(cc.conn)
		}
		if err != nil {
			return none, &CallError{Method: call.Method, Err: err}
		}
		result, err := try(&call, cc)
		if !wait || !errors.Is(err, ErrNotReady) {
			return result, err
		}
		err = c.awaitSuccessor(ctx, cc)
		if err != nil {
			return none, &CallError{Method: call.Method, Err: err}
		}
	}
}

// readyConn returns the connection that takes new calls, and with wait the next one if there is none.
func (c *Client) readyConn(ctx context.Context, wait bool) (*clientConn, error) {
	if wait {
		err := c.awaitSuccessor(ctx, nil)
		if err != nil {
			return nil, err
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.ended != nil:
		return nil, c.ended
	case c.ready == nil:
		return nil, c.notReadyLocked()
	}
	return c.ready, nil
}
