package transfer

import (
	"context"
	"errors"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
)

// maxGrants leaves a connection room for the grants that are still ending.
const maxGrants = 2 * maxRemotes

// grant is a region that one connection has open. A goroutine takes it from the Open
// to its end, because preparing, pinning and sending may all wait.
type grant struct {
	*accepted
	handle uint64
	// cancel is called when the client closes the region.
	cancel  context.CancelFunc
	windows []*conn.Window

	// accepted.mu guards these, which are zero until the region is granted.
	mem    []byte
	access conn.Access
}

func (a *accepted) open(m message) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case a.grants[m.id] != nil:
		return violation("a handle is in use")
	case len(a.grants) == maxGrants:
		a.answer(refusal(m.id, errors.New("too many regions are open")))
		return nil
	}
	ctx, cancel := context.WithCancel(a.ctx)
	g := &grant{accepted: a, handle: m.id, cancel: cancel}
	a.grants[m.id] = g
	go g.run(ctx, string(m.body), m.ref)
	return nil
}

func (a *accepted) closeGrant(handle uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if g := a.grants[handle]; g != nil {
		g.cancel()
	}
}

func refusal(handle uint64, err error) message {
	status, text := statusOf(err)
	return message{kind: kindRefuse, id: handle, code: status, body: text}
}

func (g *grant) run(ctx context.Context, name string, serial uint64) {
	var p *Publication
	defer func() { g.finish(p) }()
	err := g.prepare(ctx, name, serial)
	if err == nil {
		p, err = g.server.acquire(name, serial)
	}
	if err == nil {
		err = g.hold(ctx, p)
	}
	if err != nil {
		_ = g.conn.SendWait(ctx, refusal(g.handle, err).encode())
	}
}

func (g *grant) finish(p *Publication) {
	g.cancel()
	g.mu.Lock()
	delete(g.grants, g.handle)
	g.mu.Unlock()
	g.revoke()
	if p != nil {
		p.grants.Done()
	}
}

func (g *grant) prepare(ctx context.Context, name string, serial uint64) (err error) {
	prepare := g.server.cfg.Prepare
	if prepare != nil && serial == 0 && g.server.telemetry.isolate("Prepare", func() { err = prepare(ctx, g.peer, name) }) != nil {
		return errCallback
	}
	return err
}

// hold grants the region, and lasts until the client closes it or loses its connection.
func (g *grant) hold(ctx context.Context, p *Publication) error {
	go g.enforceWithdrawal(ctx, p)
	access := p.cfg.Access
	if p.cfg.Allow != nil && g.server.telemetry.isolate("Allow", func() { access &= p.cfg.Allow(g.peer) }) != nil {
		return errCallback
	}
	if access == 0 {
		return ErrDenied
	}
	keys := g.expose(ctx, p, access)
	g.mu.Lock()
	g.mem, g.access = p.mem, access
	g.mu.Unlock()
	// A send fails only if ctx has ended or is about to.
	_ = g.conn.SendWait(ctx, message{kind: kindGrant, id: g.handle, code: encodeAccess(access), ref: p.serial, size: len(p.mem), body: keys}.encode())
	select {
	case <-ctx.Done():
	case <-p.withdrawn:
		_ = g.conn.SendWait(ctx, message{kind: kindWithdrawn, id: g.handle}.encode())
		<-ctx.Done()
	}
	return nil
}

// enforceWithdrawal ends the connection of a client that does not let go in time.
// Taking the keys away under its work would end the connection too.
func (g *grant) enforceWithdrawal(ctx context.Context, p *Publication) {
	select {
	case <-ctx.Done():
		return
	case <-p.withdrawn:
	}
	select {
	case <-ctx.Done():
	case <-time.After(grace):
		g.conn.Abort()
	}
}

// expose returns the encoded keys by which this peer reaches the region, or none if
// its bytes must travel as messages. Any failure, such as the locked-memory limit,
// means just that.
func (g *grant) expose(ctx context.Context, p *Publication, access conn.Access) []byte {
	if p.private == nil {
		return nil
	}
	keys, err := describeParts(p.private, func(part conn.Slice) (conn.Descriptor, error) {
		w, err := g.conn.Lend(ctx, part, access)
		if err != nil {
			return conn.Descriptor{}, err
		}
		g.windows = append(g.windows, w)
		return w.Descriptor(), nil
	})
	if err == nil {
		return keys
	}
	if g.revoke(); errors.Is(err, errors.ErrUnsupported) && p.shared != nil {
		keys, err = describeParts(p.shared, func(part conn.Slice) (conn.Descriptor, error) { return g.conn.Describe(ctx, part) })
	}
	if err != nil && ctx.Err() == nil {
		g.server.telemetry.logger().Info("a region's bytes travel as messages", "region", p.name, "remote", g.peer.Addr, "cause", err)
	}
	return keys
}

func describeParts(region *conn.Region, describe func(conn.Slice) (conn.Descriptor, error)) (keys []byte, err error) {
	size := len(region.Bytes())
	for i := range keysFor(size) {
		d, err := describe(region.Slice(i*keySpan, min(keySpan, size-i*keySpan)))
		if err != nil {
			return nil, err
		}
		keys, _ = d.AppendBinary(keys)
	}
	return keys, nil
}

func (g *grant) revoke() {
	for _, w := range g.windows {
		w.RevokeFunc(nil)
	}
	g.windows = nil
}

// copySlice serves a Get or a Put.
func (a *accepted) copySlice(m message) error {
	need := conn.RemoteRead
	if m.kind == kindPut {
		need = conn.RemoteWrite
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	g := a.grants[m.ref]
	if g == nil || g.access&need == 0 {
		return violation("an access that was not granted")
	}
	for i := range m.size {
		if offset, length := m.extent(i); offset > uint64(len(g.mem)) || length > uint64(len(g.mem))-offset {
			return violation("%d bytes at offset %d are outside a region of %d", length, offset, len(g.mem))
		}
	}
	buffer := messageBuffers.Get().(*[maxMessage]byte)
	defer messageBuffers.Put(buffer)
	reply, data, ok := message{kind: kindAck, id: m.id}.append(buffer[:0]), m.data(), true
	for i := 0; i < m.size && ok; i++ {
		offset, length := m.extent(i)
		if mem := g.mem[offset:][:length]; m.kind == kindPut {
			ok, data = copyGuarded(mem, data), data[length:]
		} else {
			ok, reply = copyGuarded(buffer[len(reply):], mem), reply[:len(reply)+len(mem)]
		}
	}
	if !ok {
		reply = message{kind: kindAck, id: m.id, code: statusFault}.append(buffer[:0])
	}
	_ = a.conn.Send(reply)
	return nil
}
