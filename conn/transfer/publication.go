package transfer

import (
	"context"
	"fmt"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn"
)

// Publication is memory that a server offers under a name.
type Publication struct {
	server *Server
	name   string
	serial uint64
	mem    []byte
	cfg    RegionConfig
	// private has no remote right, and is lent through windows. shared has a key that
	// works for every peer, and so exists only with SharedKey. A
	// device pins neither before a client needs it. Either may be nil.
	private, shared *conn.Region

	// grants counts the links that have the region open.
	grants          sync.WaitGroup
	withdrawn, done chan struct{}
}

// Publish offers mem, which may be Go memory or a mapping, under a name of up to
// 1 KiB that is not in use. The memory must stay valid until the publication is done.
func (s *Server) Publish(name string, mem []byte, cfg RegionConfig) (*Publication, error) {
	p := &Publication{server: s, name: name, mem: mem, cfg: cfg, withdrawn: make(chan struct{}), done: make(chan struct{})}
	if err := s.add(p); err != nil {
		return nil, fmt.Errorf("publish %.100q: %w", name, err)
	}
	return p, nil
}

func (s *Server) add(p *Publication) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch err := checkName(p.name); {
	case err != nil:
		return err
	case p.cfg.Access == 0 || p.cfg.Access&^(conn.RemoteRead|conn.RemoteWrite) != 0:
		return invalid("Access must be RemoteRead, RemoteWrite or both")
	case p.cfg.SharedKey && (p.cfg.Allow != nil || p.cfg.Access&conn.RemoteRead == 0):
		// On siw every key allows reading, so none can make a region write-only.
		return invalid("a SharedKey cannot enforce Allow, or keep a region from being read")
	case s.closed:
		return conn.ErrClosed
	case s.published[p.name] != nil:
		return invalid("the name is in use")
	}
	if err := p.register(); err != nil {
		return err
	}
	s.serial++
	p.serial, s.published[p.name] = s.serial, p
	s.unreleased.Add(1)
	return nil
}

func (p *Publication) register() (err error) {
	if p.cfg.Unpinned || len(p.mem) == 0 || keysFor(len(p.mem)) > maxKeys {
		return nil
	}
	var local conn.Access
	if p.cfg.Access&conn.RemoteWrite != 0 {
		local = conn.LocalWrite
	}
	p.private, err = conn.Register(p.mem, local)
	if err == nil && p.cfg.SharedKey {
		p.shared, err = conn.Register(p.mem, p.cfg.Access)
	}
	return err
}

// acquire counts one more grant of a region. A serial other than zero asks for the
// very publication that the client has open on another link.
func (s *Server) acquire(name string, serial uint64) (*Publication, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch p := s.published[name]; {
	case p != nil && (serial == 0 || serial == p.serial):
		p.grants.Add(1)
		return p, nil
	case serial == 0:
		return nil, ErrNotFound
	}
	return nil, ErrWithdrawn
}

// Close withdraws the region, and frees its name at once. Clients start no more work
// on it, and a link that still has some after 2 s is ended. Close does not wait.
func (p *Publication) Close() error {
	s := p.server
	s.mu.Lock()
	defer s.mu.Unlock()
	p.withdraw()
	return nil
}

func (p *Publication) withdraw() {
	if p.server.published[p.name] == p {
		delete(p.server.published, p.name)
		close(p.withdrawn)
		go p.release()
	}
}

func (p *Publication) release() {
	p.grants.Wait()
	for _, region := range []*conn.Region{p.private, p.shared} {
		if region != nil {
			_ = region.Release(context.Background())
		}
	}
	close(p.done)
	p.server.unreleased.Done()
}

// Done is closed when the region is withdrawn and no peer can touch its memory any
// more, so that unmapping it is safe.
func (p *Publication) Done() <-chan struct{} { return p.done }

// Withdraw is Close, and then waits for Done.
func (p *Publication) Withdraw(ctx context.Context) error {
	_ = p.Close()
	select {
	case <-p.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
