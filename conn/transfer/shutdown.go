package transfer

import (
	"cmp"
	"slices"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// shard is the part of a server that is on one reactor.
type shard struct {
	member   *member
	conns    map[*accepted]struct{}
	draining bool
}

func (s *Server) addShards(home *reactor.Reactor, spread []*reactor.Reactor) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range append(slices.Clone(spread), home) {
		if s.shards[r] != nil || r == nil {
			continue
		}
		sh := &shard{conns: map[*accepted]struct{}{}}
		drain := func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.drain(sh)
		}
		evict := func() {
			if r == home {
				_ = s.Close()
			}
		}
		sh.member, s.shards[r] = join(r, engine.Servers, drain, evict), sh
	}
	s.home = s.shards[home]
}

func (s *Server) connections() (n int) {
	for _, sh := range s.shards {
		n += len(sh.conns)
	}
	return n
}

// drain asks the clients to leave a shard, or for the home shard the whole server.
func (s *Server) drain(sh *shard) {
	if sh.draining || s.closed {
		return
	}
	sh.draining = true
	if sh == s.home {
		s.stopListening()
	}
	for _, each := range s.shards {
		if each == sh || sh == s.home {
			for a := range each.conns {
				a.askToLeave()
			}
		}
	}
	s.checkDrained(sh)
}

// askToLeave tells the client if its connection is to end. One that has
// not said Hello is told when it does.
func (a *accepted) askToLeave() {
	switch {
	case a.session == nil:
	case a.server.home.draining || a.server.closed:
		a.tell(message{kind: kindLeave, code: leaveServer})
	case a.shard.draining:
		a.tell(message{kind: kindLeave, code: leaveConnection})
	}
}

// refuseOpens answers those that wait for Prepare.
func (a *accepted) refuseOpens() {
	for _, g := range a.grants {
		if g.access == 0 {
			g.refuse(ErrWithdrawn)
		}
	}
}

func (s *Server) checkDrained(sh *shard) {
	if s.home.draining && s.connections() == 0 {
		s.close()
	}
	if sh != s.home && sh.draining && len(sh.conns) == 0 {
		// The reactor has noted the failures of its own connections.
		sh.member.leave(nil)
	}
}

func (s *Server) noteFailure(err error) {
	if s.home.draining {
		s.failure = cmp.Or(s.failure, err)
	}
}

func (s *Server) stopListening() {
	for _, ln := range s.listeners {
		_ = ln.Close()
	}
}

func (s *Server) close() {
	if s.closed {
		return
	}
	s.closed = true
	s.stopListening()
	for _, p := range s.published {
		p.withdraw()
	}
	for _, p := range s.replaced {
		p.withdraw()
	}
	for _, sh := range s.shards {
		for a := range sh.conns {
			a.refuseOpens()
			a.askToLeave()
		}
	}
	for absent := range s.absent {
		s.gone(absent)
	}
	go s.finish(s.listeners, s.failure)
}

// finish ends the connections when the clients have let go of every region.
func (s *Server) finish(listeners []*conn.Listener, failure error) {
	s.unreleased.Wait()
	var ending sync.WaitGroup
	for _, ln := range listeners {
		ending.Add(1)
		ln.ShutdownFunc(grace, func(error) { ending.Done() })
	}
	ending.Wait()
	for _, ln := range listeners {
		<-ln.Done()
	}
	s.running.Wait()
	close(s.done)
	for _, sh := range s.shards {
		sh.member.leave(failure)
	}
}
