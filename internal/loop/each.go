package loop

// BatchSize is how many steps of a long job are taken before other work runs.
const BatchSize = 64

// InBatches calls step until it reports false, and then done, which may be nil. The first
// batch runs at once, and the others on the loop, or at once if that has ended. It may be
// called anywhere that step may.
func (l *Loop) InBatches(step func() (more bool), done func()) {
	for n := 1; step(); n++ {
		if n%BatchSize == 0 && l.Post(func() { l.InBatches(step, done) }) {
			return
		}
	}
	if done != nil {
		done()
	}
}

// Each is InBatches over items, in order.
func Each[T any](l *Loop, items []T, visit func(T)) { EachThen(l, items, visit, nil) }

// EachThen is Each with a callback for the end.
func EachThen[T any](l *Loop, items []T, visit func(T), done func()) {
	l.InBatches(func() bool {
		if len(items) > 0 {
			visit(items[0])
			items = items[1:]
		}
		return len(items) > 0
	}, done)
}
