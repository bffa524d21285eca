package reactor

import (
	"context"
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Devices describes the provider's devices as they are now, those that are
// unusable included.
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

// checkUsable fails if the provider has devices and none can carry connections.
func (r *Reactor) checkUsable() error {
	// A provider that cannot list its devices may still be able to connect.
	devices, _ := r.Devices(context.Background())
	var reasons []error
	for _, d := range devices {
		if d.Unusable == "" {
			return nil
		}
		reasons = append(reasons, fmt.Errorf("%s is unusable: %s", d.Name, d.Unusable))
	}
	return errors.Join(reasons...)
}

// Usage is what a reactor holds on one device.
type Usage struct {
	Device string
	// Regions counts registrations outside the pool.
	QPs, CQs, Regions int
	// Posted counts pooled receives, and Promised the credits that they back. With
	// hundreds of connections, the embedded provider posts fewer than it promises.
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
