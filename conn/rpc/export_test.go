package rpc

import (
	"testing"
	"time"
)

// AllowSlowDirectCalls keeps a slow machine from deciding whether a server reads directly.
// It comes before the test's servers are made.
func AllowSlowDirectCalls(t *testing.T) {
	before := maxCallInterval
	maxCallInterval = time.Hour
	t.Cleanup(func() { maxCallInterval = before })
}
