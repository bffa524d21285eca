package conn

import (
	"context"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// Pin registers the region now with each of a reactor's devices that is usable and
// has an address, so that a failure such as verbs.ErrLockedMemory shows at
// start-up and the first use does not wait. Each reactor and device counts the
// memory against the limit separately.
//
// The memory stays pinned until the region is released, the reactor ends or the
// device fails. That includes what was pinned before an error or the end of ctx.
// Pin must not be called in a callback.
func (r *Region) Pin(ctx context.Context, on *reactor.Reactor) error {
	e := (*engine.Engine)(on)
	_, err := loop.CallAsync(ctx, e.Loop(), func(done func(struct{}, error)) {
		switch {
		case e.Closed():
			done(struct{}{}, reactor.ErrClosed)
		case !r.region.Acquire():
			done(struct{}{}, cause.ErrReleased)
		default:
			e.Hub().Pin(r.region, func(err error) {
				r.region.Drop()
				done(struct{}{}, err)
			})
		}
	})
	if err != nil {
		return fmt.Errorf("pin a region: %w", err)
	}
	return nil
}
