package transfer

import (
	"context"
	"encoding/binary"
	"errors"

	"github.com/rdmareactor/rdmareactor/conn"
)

const (
	// maxGrants leaves a connection room for an old version of each of its regions.
	maxGrants       = 2 * maxRemotes
	maxServerGrants = 1 << 23
)

var errTooManyOpen = errors.New("too many regions are open")

// grant is a region that one connection has open. Server.mu guards it.
type grant struct {
	*accepted
	handle uint64
	// publication is nil until the name has been looked up, and access is zero until
	// the Grant has been sent.
	publication *Publication
	access      conn.Access
	// cancel ends the context of Prepare.
	cancel context.CancelFunc
	// lent lasts from a Lend to its Return.
	lent, ended bool
	windows     []*conn.Window
}

func (a *accepted) open(m message) error {
	s := a.server
	if a.grants[m.id] != nil {
		return violation("a handle is in use")
	}
	g, name := &grant{accepted: a, handle: m.id}, string(m.body)
	a.grants[m.id] = g
	s.grants++
	switch {
	case len(a.grants) > maxGrants || s.grants > maxServerGrants:
		g.refuse(errTooManyOpen)
	case s.cfg.Prepare != nil && m.ref == 0:
		g.prepare(name)
	default:
		g.attach(name, m.ref)
	}
	return nil
}

// consult runs a callback off the loop. If that succeeds and the Open still stands, it
// calls then with the server's lock.
func (g *grant) consult(what string, callback func() error, then func()) {
	s := g.server
	err := g.offload(&g.openers, func() {
		var refusal error
		if s.telemetry.isolate(what, func() { refusal = callback() }) != nil {
			refusal = errCallback
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		switch {
		case g.ended:
		case refusal != nil:
			g.refuse(refusal)
		default:
			then()
		}
	})
	if err != nil {
		g.refuse(errTooManyOpen)
	}
}

func (g *grant) prepare(name string) {
	var ctx context.Context
	ctx, g.cancel = context.WithCancel(g.ctx)
	g.consult("Prepare", func() error {
		g.server.mu.Lock()
		preparing := g.session.preparing
		if !g.ended {
			preparing.Add(1)
			defer preparing.Done()
		}
		g.server.mu.Unlock()
		if ctx.Err() != nil {
			return ctx.Err()
		}
		err := g.server.cfg.Prepare(ctx, g.peer, name)
		if errors.Is(err, ErrReplaced) {
			// As a status, it would make the client ask again without end.
			return errors.New(err.Error())
		}
		return err
	}, func() { g.attach(name, 0) })
}

func (g *grant) attach(name string, ticket uint64) {
	p, err := g.server.find(name, ticket)
	if err != nil {
		g.refuse(err)
		return
	}
	g.publication = p
	p.addGrant(g)
	access := p.cfg.Access
	if p.cfg.Allow == nil {
		g.confirm(access)
		return
	}
	g.consult("Allow", func() error {
		access &= p.cfg.Allow(g.peer)
		return nil
	}, func() { g.confirm(access) })
}

func (g *grant) confirm(access conn.Access) {
	if access == 0 {
		g.refuse(ErrDenied)
		return
	}
	p, code := g.publication, encodeAccess(access)
	if p.lendableOn(g.conn.Info()) {
		code |= mayLend
	}
	g.access = access
	g.tell(message{kind: kindGrant, id: g.handle, code: code, ref: p.ticket, size: len(p.mem), body: binary.BigEndian.AppendUint64(nil, p.version)})
	if p.state == replaced {
		g.tell(message{kind: kindReplaced, id: g.handle})
	}
}

func (g *grant) refuse(cause error) {
	status, text := statusOf(cause)
	g.tell(message{kind: kindRefuse, id: g.handle, code: status, body: text})
	g.end()
}

func (g *grant) end() {
	g.ended = true
	if g.cancel != nil {
		g.cancel()
	}
	g.revoke()
	delete(g.grants, g.handle)
	g.server.grants--
	if g.publication != nil {
		g.publication.removeGrant(g)
	}
}
