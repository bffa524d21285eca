package transfer

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
)

// Remote is a server's region that a client has open.
type Remote struct {
	client *Client
	name   string
	handle uint64
	// opened is closed by the first Grant, which sets the next three, or by the end.
	opened chan struct{}
	serial uint64
	size   int
	rights uint8

	// err is why the region can no longer be used.
	err error
	// asking is the connection that has the first Open, and blocked is for how long
	// there has been none.
	asking  *connection
	blocked time.Duration
}

// route is a Remote as one connection reaches it.
type route struct {
	remote   *Remote
	answered bool
	// rights is zero until the Grant, and after a refusal, whose cause is err.
	rights uint8
	err    error
	// keys is empty if the bytes travel as messages.
	keys     []conn.Descriptor
	inFlight int
}

// Open finds a region by its name. It stays open, on every link and through their
// failures, until it is closed or withdrawn. A client can have 1,024 open.
func (c *Client) Open(ctx context.Context, name string) (*Remote, error) {
	r := &Remote{client: c, name: name, opened: make(chan struct{})}
	if err := r.open(ctx); err != nil {
		return nil, fmt.Errorf("open %.100q: %w", name, err)
	}
	return r, nil
}

func (r *Remote) open(ctx context.Context) error {
	c := r.client
	c.mu.Lock()
	defer c.mu.Unlock()
	switch err := checkName(r.name); {
	case err != nil:
		return err
	case ctx.Err() != nil:
		return ctx.Err()
	case c.refusal() != nil:
		return c.refusal()
	case len(c.remotes) == maxRemotes:
		return fmt.Errorf("%w: %d regions are open; close some", conn.ErrBacklogFull, maxRemotes)
	}
	r.handle = c.nextSerial()
	c.remotes[r.handle] = r
	r.ask()
	c.keepTicking()
	c.mu.Unlock()
	select {
	case <-r.opened:
	case <-ctx.Done():
	}
	if c.mu.Lock(); r.serial == 0 {
		r.end(ctx.Err())
	}
	return r.err
}

func (c *Client) askAll() {
	for _, r := range c.remotes {
		r.ask()
	}
}

// ask sends the Opens that are due. One link finds out which publication has the name,
// and the others then ask for that one, so that they cannot disagree.
func (r *Remote) ask() {
	for k := range r.client.liveConnections {
		if r.serial == 0 && r.asking != nil && r.asking.current == r.asking {
			return
		}
		if k.routes[r.handle] == nil {
			k.routes[r.handle], r.asking = &route{remote: r}, k
			k.send(message{kind: kindOpen, id: r.handle, ref: r.serial, body: []byte(r.name)})
		}
	}
}

// answered handles a Grant or a Refuse.
func (k *connection) answered(m message) (err error) {
	way := k.routes[m.id]
	if way == nil {
		// The region has been closed meanwhile.
		return nil
	}
	r := way.remote
	if way.answered || (m.kind == kindGrant && r.serial != 0 && (m.ref != r.serial || m.size != r.size)) {
		return violation("a second answer to an Open, or a Grant of another region")
	}
	if way.answered = true; m.kind == kindRefuse {
		if way.err = statusError(m); r.serial == 0 || errors.Is(way.err, ErrWithdrawn) {
			r.end(way.err)
		}
		return nil
	}
	if way.keys, err = m.keys(); err != nil {
		return err
	}
	if way.rights = m.code; r.serial == 0 {
		r.serial, r.size, r.rights, r.asking = m.ref, m.size, m.code, nil
		close(r.opened)
		r.ask()
	}
	return nil
}

// Size returns the length of the region in bytes.
func (r *Remote) Size() int { return r.size }

// Close fails the region's unfinished transfers, and gives up our access. It does not
// wait.
func (r *Remote) Close() error {
	r.client.mu.Lock()
	defer r.client.mu.Unlock()
	r.end(conn.ErrClosed)
	r.client.dispatch()
	return nil
}

func (r *Remote) end(cause error) {
	if r.err != nil {
		return
	}
	c := r.client
	if r.err = cause; r.serial == 0 {
		close(r.opened)
	}
	delete(c.remotes, r.handle)
	for t := range c.transfers {
		if t.remote == r {
			t.fail(cause)
		}
	}
	for _, l := range c.links {
		if l.current != nil {
			l.current.closeIfUnused(l.current.routes[r.handle])
		}
	}
}

// closeIfUnused lets the server take back the keys of a region that has ended, once no
// slice needs them.
func (k *connection) closeIfUnused(way *route) {
	if way != nil && way.remote.err != nil && way.inFlight == 0 {
		if delete(k.routes, way.remote.handle); k.up {
			k.send(message{kind: kindClose, id: way.remote.handle})
		}
	}
}
