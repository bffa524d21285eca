package rpc

import (
	"container/list"
	"context"
	"fmt"
)

// contextWatch cancels the calls of Go that share a context, so that its end starts
// one goroutine and not one for each call. Client.mu guards it.
type contextWatch struct {
	done  <-chan struct{}
	stop  func() bool
	calls list.List
}

func (k *call) watchLocked(ctx context.Context) {
	c := k.client
	w := c.watches[ctx.Done()]
	if w == nil {
		w = &contextWatch{done: ctx.Done()}
		w.stop = context.AfterFunc(ctx, func() { c.cancelAll(w, ctx.Err()) })
		c.watches[w.done] = w
	}
	k.watch, k.watchPlace = w, w.calls.PushBack(k)
}

func (k *call) unwatchLocked() {
	w := k.watch
	if w == nil {
		return
	}
	k.watch = nil
	if w.calls.Remove(k.watchPlace); w.calls.Len() == 0 {
		w.stop()
		delete(k.client.watches, w.done)
	}
}

func (c *Client) cancelAll(w *contextWatch, cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sweepLocked(w.calls.Len(), func(step func()) {
		for ; w.calls.Len() > 0; step() {
			w.calls.Front().Value.(*call).cancelLocked(cause)
		}
	})
}

func (k *call) cancel(cause error) {
	c := k.client
	c.mu.Lock()
	defer c.mu.Unlock()
	k.cancelLocked(cause)
}

// cancelLocked fails a call whose context has ended.
func (k *call) cancelLocked(cause error) {
	if c := k.client; k.place != nil && c.ready == nil {
		cause = fmt.Errorf("%w while the client was not ready: %s", cause, c.whyNotReadyLocked())
	}
	if k.stream != nil && !k.finished {
		k.stream.pipe.discardLocked()
	}
	k.abandonLocked(cause)
}
