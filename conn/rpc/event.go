package rpc

// event wakes the goroutines that wait for a change. Its owner locks it, and it costs
// nothing while nobody waits.
type event struct{ c chan struct{} }

// next returns a channel that the next fire closes.
func (e *event) next() <-chan struct{} {
	if e.c == nil {
		e.c = make(chan struct{})
	}
	return e.c
}

// fire reports whether anybody was waiting.
func (e *event) fire() bool {
	if e.c == nil {
		return false
	}
	close(e.c)
	e.c = nil
	return true
}

func (e event) awaited() bool { return e.c != nil }
