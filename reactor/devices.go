package reactor

import (
	"context"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Devices describes the provider's devices as they are now.
func (r *Reactor) Devices(ctx context.Context) ([]verbs.DeviceInfo, error) {
	e := r.engine()
	return loop.CallAsync(ctx, e.Loop(), func(finish func([]verbs.DeviceInfo, error)) {
		if e.Closed() {
			finish(nil, ErrClosed)
			return
		}
		e.Hub().ListDevices(finish)
	})
}

// Usage is what a reactor holds on one device.
type Usage struct {
	Device string
	// Regions counts registrations outside the pool.
	QPs, CQs, Regions int
	// Posted counts pooled receives, and Promised the credits that they back.
	Posted, Promised int
	Pool             pool.Stats
}

// Usage reports on each device that the reactor has used and not lost.
func (r *Reactor) Usage(ctx context.Context) ([]Usage, error) {
	e := r.engine()
	return loop.Call(ctx, e.Loop(), func() ([]Usage, error) {
		var all []Usage
		for _, d := range e.Hub().Devices() {
			u := d.Usage()
			all = append(all, Usage{d.Info().Name, u.QPs, u.CQs, u.Regions, u.Posted, u.Promised, d.Pool().Stats()})
		}
		return all, nil
	})
}
