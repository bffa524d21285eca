// Package redial lets the dials to one destination share a retry schedule while
// it is down: one of them probes, and the others wait for its result.
package redial

import "slices"

// Destination is the state that dials of type D share. Its zero value is up.
type Destination[D comparable] struct {
	// queue is empty while the destination is up. Its head is the probe.
	queue  []D
	queued map[D]bool
}

// Down reports whether the last news of the destination was a failure.
func (d *Destination[D]) Down() bool { return len(d.queue) > 0 }

// IsProbe reports whether the destination is down and dial makes its attempts.
func (d *Destination[D]) IsProbe(dial D) bool { return d.Down() && d.queue[0] == dial }

// MayAttempt reports whether dial may try now. If not, it is a follower.
func (d *Destination[D]) MayAttempt(dial D) bool { return !d.Down() || d.Failed(dial) }

// Failed marks the destination down, and reports whether dial is the probe.
func (d *Destination[D]) Failed(dial D) (probe bool) {
	if !d.queued[dial] {
		if d.queued == nil {
			d.queued = map[D]bool{}
		}
		d.queued[dial] = true
		d.queue = append(d.queue, dial)
	}
	return d.IsProbe(dial)
}

// Followers returns the dials that wait for the probe.
func (d *Destination[D]) Followers() []D { return slices.Clone(d.queue[min(1, len(d.queue)):]) }

// Reached marks the destination up, and returns the other dials that waited.
func (d *Destination[D]) Reached(dial D) []D {
	waited := slices.DeleteFunc(d.queue, func(other D) bool { return other == dial })
	d.queue, d.queued = nil, nil
	return waited
}

// Leave removes a dial. If it was the probe, the next in line inherits that.
func (d *Destination[D]) Leave(dial D) (heir D, inherits bool) {
	if !d.queued[dial] {
		return heir, false
	}
	delete(d.queued, dial)
	if !d.IsProbe(dial) {
		i := slices.Index(d.queue, dial)
		d.queue = slices.Delete(d.queue, i, i+1)
		return heir, false
	}
	d.queue[0] = heir
	if d.queue = d.queue[1:]; d.Down() {
		return d.queue[0], true
	}
	return heir, false
}
