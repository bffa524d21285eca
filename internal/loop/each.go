package loop

// eachBatch is how many items Each visits before other work runs.
const eachBatch = 64

// Each visits items in order: the first few at once, and the rest in batches on
// the loop, or at once if that has ended. It may be called anywhere that visit may.
func Each[T any](l *Loop, items []T, visit func(T)) {
	for i, item := range items {
		if i > 0 && i%eachBatch == 0 && l.Post(func() { Each(l, items[i:], visit) }) {
			return
		}
		visit(item)
	}
}
