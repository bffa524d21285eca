package connect

import (
	"container/list"

	"github.com/rdmareactor/rdmareactor/internal/engine"
)

// Shutdown closes the listener and drains its connections. When they have all ended it
// calls then, on any goroutine, with an error if any of them lost something.
func (ln *Listener) Shutdown(then func(error)) {
	ln.mu.Lock()
	if ln.shutdown == nil {
		ln.shutdown = new(engine.Losses)
	}
	losses := ln.shutdown
	ln.onEnd = append(ln.onEnd, func() { then(losses.Err()) })
	ln.mu.Unlock()
	ln.Close()
	// Those still in their handshake are drained as they open.
	ln.eachConn(Accepted.Drain, &ln.established)
	ln.checkShutdown()
}

func (ln *Listener) checkShutdown() {
	select {
	case <-ln.done:
	default:
		return
	}
	var waiting []func()
	ln.mu.Lock()
	if ln.handshakes.Len()+ln.established.Len() == 0 {
		waiting, ln.onEnd = ln.onEnd, nil
	}
	ln.mu.Unlock()
	for _, then := range waiting {
		then()
	}
}

// NoteFailure tells a shutdown of the listener, or of its reactor, that the connection has
// lost something. It may be called anywhere.
func (r *Request) NoteFailure(err error) {
	ln := r.listener
	ln.mu.Lock()
	losses := ln.shutdown
	ln.mu.Unlock()
	if losses != nil {
		losses.Add(err)
	}
	if r.network != ln.network {
		ln.network.engine.NoteFailure(err)
	}
}

// spreadMember stands for a listener's connections on other reactors, so that a drain of its
// own reactor covers them. It outlives the listener for as long as they do.
type spreadMember struct {
	listener *Listener
	element  *list.Element
}

// joinSpread runs on the loop.
func (ln *Listener) joinSpread() {
	s := &spreadMember{listener: ln}
	s.element = ln.network.engine.Join(s)
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.onEnd = append(ln.onEnd, func() { ln.network.loop.Post(s.Evict) })
}

// Drain implements engine.Drainer. The connections report their own failures.
func (s *spreadMember) Drain() { s.listener.Shutdown(func(error) {}) }

// Evict implements engine.Member. The connections go on, since their reactors do.
func (s *spreadMember) Evict() {
	s.listener.network.engine.Leave(s.element)
}
