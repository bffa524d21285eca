package transfer

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
)

type publicationState uint8

// The states, in order. A replaced publication serves only the batches that were under way.
const (
	current publicationState = iota
	replaced
	withdrawn
	released
)

// Publication is memory that a server offers under a name: one version of a region.
type Publication struct {
	server  *Server
	name    string
	mem     []byte
	cfg     RegionConfig
	version uint64
	// ticket is known only to clients that have opened the region. It opens this very
	// version on their other links.
	ticket   uint64
	mapsFile func() bool
	done     chan struct{}

	state publicationState
	// private has no remote right, and is lent through windows. shared has a key that
	// works for every peer, and so exists only with SharedKey.
	private, shared *conn.Region
	grants          map[*grant]struct{}
	// copying counts the slices that workers are serving.
	copying int
	// deadline bounds the states replaced and withdrawn.
	deadline *time.Timer
}

// Publish offers mem, which may be Go memory or a mapping, under a name of up to
// 1 KiB that is not in use. The memory must stay valid until the publication is done.
func (s *Server) Publish(name string, mem []byte, cfg RegionConfig) (*Publication, error) {
	return s.publish(name, mem, cfg, false)
}

// Replace is Publish for a name that may be in use. In one step, the name and every
// client's open Remote move to the new memory. Batches under way finish on the old
// publication, which is done when they have, or is withdrawn after ReplaceTimeout.
func (s *Server) Replace(name string, mem []byte, cfg RegionConfig) (*Publication, error) {
	return s.publish(name, mem, cfg, true)
}

func (s *Server) publish(name string, mem []byte, cfg RegionConfig, mayReplace bool) (*Publication, error) {
	var random [8]byte
	_, _ = rand.Read(random[:])
	p := &Publication{
		server: s, name: name, mem: mem, cfg: cfg, ticket: binary.BigEndian.Uint64(random[:]) | 1,
		mapsFile: sync.OnceValue(func() bool { return mapsFile(mem) }), done: make(chan struct{}),
	}
	err := s.add(p, mayReplace)
	if err != nil {
		return nil, fmt.Errorf("publish %.100q: %w", name, err)
	}
	return p, nil
}

func (s *Server) add(p *Publication, mayReplace bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	old, err := s.published[p.name], checkName(p.name)
	switch {
	case err != nil:
		return err
	case p.cfg.Access == 0 || p.cfg.Access&^(conn.RemoteRead|conn.RemoteWrite) != 0:
		return invalid("Access must be RemoteRead, RemoteWrite or both")
	case p.cfg.SharedKey && (p.cfg.Allow != nil || p.cfg.Access&conn.RemoteRead == 0):
		// On siw every key allows reading, so none can make a region write-only.
		return invalid("a SharedKey cannot enforce Allow, or keep a region from being read")
	case s.closed:
		return conn.ErrClosed
	case old != nil && !mayReplace:
		return invalid("the name is in use")
	}
	p.version, s.published[p.name] = s.nextSerial(), p
	s.unreleased.Add(1)
	if old != nil {
		old.replace()
	}
	return nil
}

// find looks up a name. A ticket other than zero asks for one version.
func (s *Server) find(name string, ticket uint64) (*Publication, error) {
	p := s.published[name]
	switch {
	case p != nil && (ticket == 0 || ticket == p.ticket):
		return p, nil
	case ticket == 0:
		return nil, ErrNotFound
	case s.replaced[ticket] != nil:
		return s.replaced[ticket], nil
	case p != nil && p.replaces(ticket):
		return nil, ErrReplaced
	}
	return nil, ErrWithdrawn
}

// The versions of one region share the upper bits of their tickets. So a client that has
// missed a withdrawal does not take the name's next owner for a replacement.
const versionBits = 24

func (p *Publication) replaces(ticket uint64) bool {
	return p.ticket>>versionBits == ticket>>versionBits
}

func (p *Publication) addGrant(g *grant) {
	if p.grants == nil {
		p.grants = map[*grant]struct{}{}
	}
	p.grants[g] = struct{}{}
}

func (p *Publication) removeGrant(g *grant) {
	delete(p.grants, g)
	p.releaseIfUnused()
}

func (p *Publication) replace() {
	s := p.server
	s.published[p.name].ticket = p.ticket>>versionBits<<versionBits | (p.ticket+2)%(1<<versionBits)
	p.state, s.replaced[p.ticket] = replaced, p
	for g := range p.grants {
		if g.access != 0 {
			g.tell(message{kind: kindReplaced, id: g.handle})
		}
	}
	p.releaseOr(s.cfg.ReplaceTimeout, p.withdraw)
}

func (p *Publication) withdraw() {
	status := statusWithdrawn
	switch p.state {
	case current:
		delete(p.server.published, p.name)
	case replaced:
		delete(p.server.replaced, p.ticket)
		status = statusReplaced
	default:
		return
	}
	p.state = withdrawn
	notice := message{kind: kindWithdrawn, code: status}
	for g := range p.grants {
		notice.id = g.handle
		if g.access == 0 {
			g.refuse(statusError(notice))
		} else {
			g.tell(notice)
		}
	}
	// Taking the keys away under a client's work would end its connection too.
	p.releaseOr(grace, func() {
		for g := range p.grants {
			g.conn.Abort()
		}
	})
}

// releaseOr calls enforce, with the server's lock, unless the clients let go in time.
func (p *Publication) releaseOr(limit time.Duration, enforce func()) {
	p.releaseIfUnused()
	if p.state == released {
		return
	}
	p.stopDeadline()
	p.deadline = time.AfterFunc(limit, func() {
		p.server.mu.Lock()
		defer p.server.mu.Unlock()
		enforce()
	})
}

func (p *Publication) stopDeadline() {
	if p.deadline != nil {
		p.deadline.Stop()
	}
}

func (p *Publication) releaseIfUnused() {
	if p.state == current || p.state == released || len(p.grants) > 0 || p.copying > 0 {
		return
	}
	p.state = released
	p.stopDeadline()
	delete(p.server.replaced, p.ticket)
	if p.private == nil {
		p.release()
	} else {
		go p.release()
	}
}

func (p *Publication) release() {
	for _, region := range []*conn.Region{p.private, p.shared} {
		if region != nil {
			_ = region.Release(context.Background())
		}
	}
	close(p.done)
	p.server.unreleased.Done()
}

// Version identifies the publication among those of its name. A later one has a higher number.
func (p *Publication) Version() uint64 { return p.version }

// Close withdraws the publication, and frees its name at once unless it has been
// replaced. Clients start no more work on it, and a link that still has some after 2 s
// is ended. Close does not wait.
func (p *Publication) Close() error {
	p.server.mu.Lock()
	defer p.server.mu.Unlock()
	p.withdraw()
	return nil
}

// Done is closed when the publication is withdrawn or replaced and no peer can touch its
// memory any more, so that unmapping it is safe.
func (p *Publication) Done() <-chan struct{} { return p.done }

// Withdraw is Close, and then waits for Done.
func (p *Publication) Withdraw(ctx context.Context) error {
	if inCallback() {
		return errInCallback
	}
	_ = p.Close()
	select {
	case <-p.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
