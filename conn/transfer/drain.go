package transfer

import (
	"cmp"
	"context"
	"errors"
	"slices"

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

// mayCall tells why an Open or a List cannot start. Once a server that shuts down has
// gone, they wait for its successor.
func (c *Client) mayCall(ctx context.Context) error {
	if inCallback() {
		return errInCallback
	}
	err := cmp.Or(ctx.Err(), c.refusal())
	if err == nil && c.preferred() != nil {
		return c.serverLeaving
	}
	return err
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
	if scope == leaveServer {
		c.serverLeaving, k.lastBatch = errShuttingDown, c.serial
		// It may now take batches that it had passed over.
		k.enqueueAll()
	}
	k.leaving, k.lastBatch = true, cmp.Or(k.lastBatch, c.serial)
}

var errLeft = errors.New("the server asked for the connection to be closed")

// closeFinished closes whatever was waiting for its work to end.
func (c *Client) closeFinished() {
	if c.draining && len(c.transfers)+c.awaited+len(c.listings) == 0 {
		c.shutDown(reactor.ErrClosed)
	}
	for k := range c.liveConnections {
		if k.leaving && len(k.slices) == 0 && !k.needed() {
			k.close(errLeft)
		}
	}
}

func (k *connection) needed() bool {
	c := k.client
	for t := range c.transfers {
		if k.takes(t) {
			return true
		}
	}
	for b := range c.opening {
		if b.handle <= k.lastBatch {
			return true
		}
	}
	return slices.ContainsFunc(c.listings, func(l *listing) bool { return l.via == k && l.id <= k.lastBatch })
}

func (k *connection) takes(t *Transfer) bool { return !k.leaving || t.number <= k.lastBatch }
