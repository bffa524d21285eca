package datagram

import (
	"context"
	"fmt"
	"net/netip"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/fsm"
)

// Membership is an endpoint's state in one group.
type Membership struct {
	Group netip.Addr
	// State is one of the table [fsm.Membership]. Datagrams flow in fsm.Joined.
	State fsm.State
	// Err is the failure that led to the state, if any.
	Err error
}

// Join makes the endpoint receive what is sent to a multicast group, its own
// datagrams perhaps included, and returns the Peer for sending to it. If the first
// attempt fails or ctx ends, the endpoint is not in the group. After success it
// rejoins by itself until Leave. The span of ctx, if it has one, becomes the parent
// of the membership's trace.
//
// In a callback, use [Endpoint.JoinFunc].
func (e *Endpoint) Join(ctx context.Context, group netip.Addr) (Peer, error) {
	ctxErr := ctx.Err()
	if ctxErr != nil {
		return Peer{}, fmt.Errorf("join %v: %w", group, ctxErr)
	}
	e = e.forGroups()
	result := newOutcome[Peer]()
	m, err := e.join(trace.SpanContextFromContext(ctx), group, result.set)
	if err != nil {
		return Peer{}, err
	}
	err = e.host.loop.Await(ctx, result.known)
	if err != nil {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.leaveLocked(m, err)
		return Peer{}, fmt.Errorf("join %v: %w", group, err)
	}
	return result.value, result.err
}

// JoinFunc is Join without the wait. Unless it returns an error, done gets the
// result on the loop. It may be nil for an endpoint that only listens.
func (e *Endpoint) JoinFunc(group netip.Addr, done func(Peer, error)) error {
	if done == nil {
		done = func(Peer, error) {}
	}
	_, err := e.forGroups().join(trace.SpanContext{}, group, done)
	return err
}

// Leave leaves a group, or gives up joining it. It does not wait, and datagrams
// that are on their way may still be delivered.
func (e *Endpoint) Leave(group netip.Addr) error {
	e = e.forGroups()
	e.mu.Lock()
	defer e.mu.Unlock()
	m := e.groups[cleanGroup(group)]
	switch {
	case e.closing.Load():
		return fmt.Errorf("leave %v: %w", group, e.refusalLocked())
	case m == nil:
		return fmt.Errorf("leave %v: %w", group, ErrNotJoined)
	}
	e.leaveLocked(m, nil)
	return nil
}

// cleanGroup drops the zone, because the endpoint's address picks the interface.
func cleanGroup(group netip.Addr) netip.Addr { return group.Unmap().WithZone("") }

func (e *Endpoint) join(parent trace.SpanContext, group netip.Addr, done func(Peer, error)) (*membership, error) {
	group = cleanGroup(group)
	e.mu.Lock()
	defer e.mu.Unlock()
	err := e.checkJoinLocked(group)
	if err != nil {
		return nil, fmt.Errorf("join %v: %w", group, err)
	}
	m := &membership{endpoint: e, group: group, done: done, delays: connect.NewRedial(e.host.loop, e.cfg.Backoff, 0)}
	m.trace.Follow(parent)
	e.groups[group] = m
	e.live++
	// Posting under the lock keeps a Leave and a Join of one group in order.
	e.host.loop.Post(m.start)
	return m, nil
}

func (e *Endpoint) checkJoinLocked(group netip.Addr) error {
	switch {
	case !group.IsMulticast():
		return fmt.Errorf("%w: a group is in 224.0.0.0/4 or ff00::/8", ErrAddress)
	case group.Is4() != e.addr.Addr().Is4():
		return fmt.Errorf("%w: the endpoint, %v, is of another IP version", ErrAddress, e.addr.Addr())
	case e.closing.Load():
		return e.refusalLocked()
	case e.groups[group] != nil:
		return ErrJoined
	case e.live == maxGroups:
		return fmt.Errorf("%w: the limit is %d groups", ErrTooMany, maxGroups)
	}
	return e.down
}

func (e *Endpoint) leaveLocked(m *membership, cause error) {
	if e.groups[m.group] == m {
		delete(e.groups, m.group)
		e.backlog.wakeWaiters()
		e.host.loop.Post(func() { m.fire(fsm.Leave, cause) })
	}
}
