package datagram

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// member is an endpoint as its reactor sees it.
type member struct{ endpoint *Endpoint }

func (m member) Evict() { m.endpoint.abort(reactor.ErrClosed) }
func (m member) Drain() { _ = m.endpoint.Close() }

// linked puts a link that has just become ready to work.
func (e *Endpoint) linked(l *link) {
	if l.ended || !e.publish(l) {
		return
	}
	e.timer.Stop()
	e.delays.Connected()
	if !e.opened {
		e.opened = true
		e.reportOpen(e, nil)
		return
	}
	e.host.loop.Logger().Info("datagram endpoint is back", "addr", l.addr)
	for _, m := range slices.Clone(e.memberships) {
		m.fire(fsm.Join, nil)
	}
	e.announceRoom()
}

// publish lets other goroutines use the link. It reports false if the endpoint
// has begun to close meanwhile.
func (e *Endpoint) publish(l *link) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closing.Load() {
		return false
	}
	e.addr, e.mtu, e.down = l.addr, l.path.MTU, nil
	return true
}

func (e *Endpoint) reportOpen(opened *Endpoint, err error) {
	done := e.onOpen
	e.onOpen = nil
	e.call(func() { done(opened, err) })
}

// lost ends the current link, and plans the next.
func (e *Endpoint) lost(cause error) {
	if !e.opened || e.closing.Load() {
		if e.link != nil && e.link.draining {
			e.host.NoteFailure(fmt.Errorf("send the backlog of %v: %w", e.addr, cause))
		}
		e.abort(cause)
		return
	}
	if e.link != nil && e.link.ready {
		e.host.loop.Logger().Warn("datagram endpoint lost its queue pair, and will try to get it back", "addr", e.addr, "error", cause)
	}
	down := fmt.Errorf("the endpoint is %w: %w", ErrUnavailable, cause)
	e.mu.Lock()
	e.down = down
	e.mu.Unlock()
	e.dropLink(fsm.Suspend, cause, down)
	delay, ok := e.nextDelay(&e.delays)
	if ok {
		e.timer.Reset(delay)
	} else {
		e.abort(cause)
	}
}

// dropLink ends all that needs the QP, groups first, and then the link.
func (e *Endpoint) dropLink(event fsm.Event, cause, refusal error) {
	for _, m := range slices.Clone(e.memberships) {
		m.interrupt(event, cause, refusal)
	}
	for _, r := range slices.Clone(e.resolutions) {
		r.finish(Peer{}, refusal)
	}
	for more := true; more; {
		more = e.takeQueued(e.drop)
	}
	l := e.link
	if l != nil {
		e.link = nil
		l.tearDown()
	}
}

func (e *Endpoint) timerFired() {
	switch {
	case e.link != nil || !e.opened || e.closing.Load():
		e.lost(timedOut(e.cfg.Timeout))
	default:
		e.timer.Reset(e.cfg.Timeout)
		err := e.bind(e.addr)
		if err != nil {
			e.lost(err)
		}
	}
}

// drain frees the port, and stops the endpoint once its backlog has left.
func (e *Endpoint) drain() {
	l := e.link
	if l == nil || !l.ready {
		e.stop()
		return
	}
	e.timer.Reset(e.cfg.Timeout)
	l.stopListening()
	l.draining = true
	l.work.Schedule()
}

// abort closes the endpoint now, on the loop.
func (e *Endpoint) abort(cause error) {
	e.markClosing(cause)
	e.stop()
}

func (e *Endpoint) stop() {
	if e.stopping {
		return
	}
	e.stopping = true
	e.timer.Stop()
	e.cancelLookup()
	// After Close the RDMA side may still be sending its backlog.
	rdmaSide := e.rdmaSide.Load()
	if rdmaSide != nil && !rdmaSide.closing.Load() {
		rdmaSide.abort(e.Err())
	}
	e.dropLink(fsm.Leave, e.Err(), e.refusal())
	// A Join or Resolve that was posted before the close must get its answer first.
	e.links++
	e.host.loop.Post(e.linkGone)
}

func (e *Endpoint) linkGone() {
	e.links--
	if e.links > 0 || !e.stopping {
		return
	}
	err := e.Err()
	if !e.opened {
		e.reportOpen(nil, fmt.Errorf("open %s: %w", e.target, cmp.Or(err, ErrClosed)))
	} else if e.cfg.OnClose != nil {
		e.call(func() { e.cfg.OnClose(e, err) })
	}
	e.call(func() {
		close(e.done)
		e.host.Leave(e.element)
	})
}

// nextDelay reports false when the attempts are used up.
func (e *Endpoint) nextDelay(delays *connect.Redial) (time.Duration, bool) {
	delay, err := delays.Next()
	if errors.Is(err, ErrPanic) {
		e.callbackFailed(err)
	}
	return delay, err == nil
}
