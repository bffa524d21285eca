package testbed

import (
	"bytes"
	"log/slog"
	"strings"
	"sync"
)

// Logs keeps what has been logged, as text with a line for each record.
type Logs struct {
	mu   sync.Mutex
	text bytes.Buffer
}

// Logger returns a logger that writes to l.
func (l *Logs) Logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }

// Write implements io.Writer.
func (l *Logs) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

// Count returns the number of records that contain all the parts.
func (l *Logs) Count(parts ...string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	count := 0
	for line := range strings.Lines(l.text.String()) {
		found := 0
		for found < len(parts) && strings.Contains(line, parts[found]) {
			found++
		}
		if found == len(parts) {
			count++
		}
	}
	return count
}
