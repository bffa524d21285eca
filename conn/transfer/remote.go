package transfer

import (
	"cmp"
	"context"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn"
)

// Remote is a server's region that a client has open. It follows the region's replacements.
type Remote struct {
	client *Client
	name   string

	// call is the Open that waits for the first Grant.
	call *openCall
	// binding is the version that new batches get, and older those that only earlier
	// batches still use.
	binding *binding
	older   []*binding
	// size and version are those of the latest Grant.
	size    int
	version uint64
	// err is why the region takes no more batches.
	err error
}

// openCall is a call of OpenAll. It is done when none of its regions is pending, or one
// has failed.
type openCall struct {
	pending int
	done    chan struct{}
	err     error
}

func (o *openCall) settle(name string, err error) {
	if o.pending == 0 {
		return
	}
	o.pending--
	if err != nil {
		o.pending, o.err = 0, fmt.Errorf("open %.100q: %w", name, err)
	}
	if o.pending == 0 {
		close(o.done)
	}
}

// Open finds a region by its name. It stays open, on every link and through their
// failures, until it is closed or withdrawn, or the server restarts. A client can have
// 131,072 open.
func (c *Client) Open(ctx context.Context, name string) (*Remote, error) {
	all, err := c.OpenAll(ctx, []string{name})
	if err != nil {
		return nil, err
	}
	return all[0], nil
}

// OpenAll is Open for many names, with one round trip for every 4,096. It returns the
// regions in the order of their names, or else none and the first failure.
func (c *Client) OpenAll(ctx context.Context, names []string) ([]*Remote, error) {
	if len(names) == 0 {
		return nil, nil
	}
	call := &openCall{pending: len(names), done: make(chan struct{})}
	var all []*Remote
	c.locked(func() {
		all = c.startOpens(ctx, call, names)
		if len(all) > 1 {
			c.leaveOpensToLoop()
		}
	})
	select {
	case <-call.done:
	case <-ctx.Done():
	}
	c.locked(func() {
		for _, r := range all {
			if r.call != nil && call.pending > 0 {
				call.settle(r.name, ctx.Err())
			}
		}
		if call.err != nil {
			for _, r := range all {
				r.close(conn.ErrClosed)
			}
		}
	})
	if call.err != nil {
		return nil, call.err
	}
	return all, nil
}

func (c *Client) startOpens(ctx context.Context, call *openCall, names []string) []*Remote {
	refusal := c.mayCall(ctx)
	if refusal == nil && len(c.remotes)+len(names) > maxRemotes {
		refusal = tooMany(maxRemotes, "regions open", "close some")
	}
	for _, name := range names {
		err := cmp.Or(checkName(name), refusal)
		if err != nil {
			call.settle(name, err)
			return nil
		}
	}
	all := make([]*Remote, len(names))
	for i, name := range names {
		all[i] = &Remote{client: c, name: name, call: call}
		c.remotes[all[i]] = struct{}{}
		all[i].bind()
	}
	c.awaited += len(names)
	return all
}

// opened ends the wait of Open, if there is one.
func (r *Remote) opened(err error) {
	if r.call != nil {
		r.call.settle(r.name, err)
		r.call = nil
		r.client.awaited--
		r.client.woke = true
	}
}

// Size returns the length of the region in bytes, in the latest version that the client
// knows of.
func (r *Remote) Size() int {
	r.client.mu.Lock()
	defer r.client.mu.Unlock()
	return r.size
}

// Version returns the latest Publication.Version that the client knows of.
func (r *Remote) Version() uint64 {
	r.client.mu.Lock()
	defer r.client.mu.Unlock()
	return r.version
}

// Close fails the region's unfinished transfers, and gives up our access. It does not
// wait.
func (r *Remote) Close() error {
	r.client.locked(func() { r.close(conn.ErrClosed) })
	return nil
}

// refuse stops new batches. Those on older versions go on.
func (r *Remote) refuse(cause error) {
	r.err = cmp.Or(r.err, cause)
	r.opened(cause)
	if len(r.older) == 0 {
		delete(r.client.remotes, r)
	}
}

func (r *Remote) close(cause error) {
	r.refuse(cause)
	r.binding.end(cause)
	for len(r.older) > 0 {
		r.older[0].end(cause)
	}
}
