package device

// forEachQP is Loop.InBatches over the QPs of some groups. It skips a QP that closes
// before its turn, or joins after this call.
func (d *Device) forEachQP(groups []*group, visit func(*QP), done func()) {
	last, slot := d.joined, 0
	d.hub.loop.InBatches(func() bool {
		if len(groups) == 0 {
			return false
		}
		members := groups[0].members
		if slot == len(members) {
			groups, slot = groups[1:], 0
			return true
		}
		q := members[slot].qp
		if q != nil && q.order <= last {
			visit(q)
		}
		slot++
		return true
	}, done)
}
