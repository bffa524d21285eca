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

func (k *call) watchLocked() {
	c, ctx := k.client, k.ctx
	w := c.watches[ctx.Done()]
	if w == nil {
		w = &contextWatch{done: ctx.Done()}
		w.stop = context.AfterFunc(ctx, func() { c.cancelAll(w) })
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
	w.calls.Remove(k.watchPlace)
	if w.calls.Len() == 0 {
		w.stop()
		delete(k.client.watches, w.done)
	}
}

func (c *Client) cancelAll(w *contextWatch) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sweepLocked(w.calls.Len(), func(step func()) {
		for w.calls.Len() > 0 {
			k := w.calls.Front().Value.(*call)
			k.unwatchLocked()
			k.cancelLocked()
			step()
		}
	})
}

func (k *call) cancel() {
	c := k.client
	c.mu.Lock()
	defer c.mu.Unlock()
	k.cancelLocked()
}

// cancelLocked fails a call whose context has ended. Contexts that end for different reasons
// can share one Done channel, so the error is the call's own.
func (k *call) cancelLocked() {
	c, cause := k.client, k.ctx.Err()
	if k.element != nil && c.ready == nil {
		cause = fmt.Errorf("%w while the client was not ready: %s", cause, c.whyNotReadyLocked().Error())
	}
	if k.stream != nil && k.cc != nil {
		k.cc.mux.Discard(&k.flow)
	}
	k.abandonLocked(cause)
}
