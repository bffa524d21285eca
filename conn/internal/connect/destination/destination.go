// Package destination lets the dials to one place share a retry schedule while it
// is down: one of them probes, and the others wait for its result.
package destination

import "container/list"

// Destination is the state that dials of type D share. Its zero value is up.
type Destination[D comparable] struct {
	// queue is empty while the destination is up. Its head is the probe.
	queue  list.List
	queued map[D]*list.Element
}

// Down reports whether the last news of the destination was a failure.
func (d *Destination[D]) Down() bool { return d.queue.Len() > 0 }

// IsProbe reports whether the destination is down and dial makes its attempts.
func (d *Destination[D]) IsProbe(dial D) bool { return d.Down() && d.queue.Front().Value.(D) == dial }

// Failed marks the destination down, and reports whether dial is the probe.
func (d *Destination[D]) Failed(dial D) (probe bool) {
	if d.queued[dial] == nil {
		if d.queued == nil {
			d.queued = map[D]*list.Element{}
		}
		d.queued[dial] = d.queue.PushBack(dial)
	}
	return d.IsProbe(dial)
}

// All returns the dials that know the destination to be down.
func (d *Destination[D]) All() []D {
	all := make([]D, 0, d.queue.Len())
	for at := d.queue.Front(); at != nil; at = at.Next() {
		all = append(all, at.Value.(D))
	}
	return all
}

// Reached marks the destination up, and returns the other dials that waited.
func (d *Destination[D]) Reached(dial D) []D {
	d.Leave(dial)
	waited := d.All()
	d.queue.Init()
	d.queued = nil
	return waited
}

// Leave removes a dial. If it was the probe, the next in line takes that over.
func (d *Destination[D]) Leave(dial D) (next D, takesOver bool) {
	place, wasProbe := d.queued[dial], d.IsProbe(dial)
	if place == nil {
		return next, false
	}
	delete(d.queued, dial)
	d.queue.Remove(place)
	if wasProbe && d.Down() {
		return d.queue.Front().Value.(D), true
	}
	return next, false
}
