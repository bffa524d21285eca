package engine

import (
	"fmt"
	"sync"
)

// Losses counts what kept a graceful shutdown from being clean. Any goroutine may use it.
type Losses struct {
	mu    sync.Mutex
	count int
	first error
}

// Add records one loss.
func (l *Losses) Add(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.count++
	if l.count == 1 {
		l.first = err
	}
}

// Err returns nil if there has been none.
func (l *Losses) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch l.count {
	case 0:
		return nil
	case 1:
		return fmt.Errorf("a connection or endpoint did not close cleanly: %w", l.first)
	default:
		return fmt.Errorf("connections and endpoints did not close cleanly, in %d cases; the first: %w", l.count, l.first)
	}
}
