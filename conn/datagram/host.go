package datagram

import (
	"net/netip"

	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// host is what the endpoints of one reactor share. All but its engine and loop is
// for the loop alone.
type host struct {
	*engine.Engine
	loop    *loop.Loop
	machine *fsm.Machine
	// unbinding counts the ports that are not yet free, and afterUnbind holds the
	// new endpoints that wait for that.
	unbinding   int
	afterUnbind []func()
}

func hostOf(r *reactor.Reactor) *host {
	return engine.Local((*engine.Engine)(r), func(e *engine.Engine) *host {
		return &host{Engine: e, loop: e.Loop(), machine: fsm.NewMachine(fsm.Membership())}
	})
}

// unbind closes an ID that holds a port.
func (h *host) unbind(id verbs.ID, done func()) {
	h.unbinding++
	h.Hub().CloseID(id, func() {
		done()
		h.unbinding--
		if h.unbinding == 0 {
			waiting := h.afterUnbind
			h.afterUnbind = nil
			for _, proceed := range waiting {
				h.loop.Schedule(loop.Poll, proceed)
			}
		}
	})
}

// whenUnbound waits for the ports that are being freed, because Close does not.
func (h *host) whenUnbound(proceed func()) {
	if h.unbinding > 0 {
		h.afterUnbind = append(h.afterUnbind, proceed)
		return
	}
	proceed()
}

// lookUp calls done on the loop, perhaps at once, with the target's addresses, unless
// cancel is called first.
func (h *host) lookUp(cfg *Config, target address.Target, done func([]netip.Addr, error)) (cancel func()) {
	if target.IP.IsValid() {
		done([]netip.Addr{target.IP}, nil)
		return func() {}
	}
	return connect.NetworkOf(h.Engine).LookUp(cfg.Resolver, target.Host, done)
}

// outcome is the result of a call that waits for its callback form.
type outcome[T any] struct {
	value T
	err   error
	known chan struct{}
}

func newOutcome[T any]() *outcome[T] { return &outcome[T]{known: make(chan struct{})} }

func (o *outcome[T]) set(value T, err error) {
	o.value, o.err = value, err
	close(o.known)
}
