package transfer

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/reactor"
)

// drain takes no new work, and closes the client when what it has is finished.
func (c *Client) drain() {
	c.onLoop(func() { c.draining = true })
}

// refusal is why the client takes no new work, or nil.
func (c *Client) refusal() error {
	if c.closed == nil && c.draining {
		return reactor.ErrClosed
	}
	return c.closed
}

// noteOutcome makes the drain fail with a batch that its caller had not cancelled.
func (c *Client) noteOutcome(t *Transfer) {
	if c.draining && t.result != nil && !t.cancelled {
		c.drainFailure = cmp.Or(c.drainFailure, t.result)
	}
}

// leave handles the server's request to end a connection. It goes on serving the
// batches that have been started, and takes no later ones.
func (k *connection) leave(scope uint8) {
	c := k.client
	k.leaving, k.lastBatch = true, cmp.Or(k.lastBatch, c.serial)
	if scope == leaveServer {
		c.serverLeaving = fmt.Errorf("%w: the server is shutting down", ErrWithdrawn)
	}
}

var errLeft = errors.New("the server asked for the connection to be closed")

// closeFinished closes whatever was waiting for its work to end.
func (c *Client) closeFinished() {
	if c.draining && len(c.transfers) == 0 {
		c.shutDown(reactor.ErrClosed)
	}
	for k := range c.liveConnections {
		if k.leaving && len(k.slices) == 0 && !k.needed() {
			k.up, k.err = false, errLeft
			_ = k.conn.Close()
		}
	}
}

func (k *connection) needed() bool {
	for t := range k.client.transfers {
		if k.takes(t) {
			return true
		}
	}
	return false
}

func (k *connection) takes(t *Transfer) bool { return !k.leaving || t.number <= k.lastBatch }
