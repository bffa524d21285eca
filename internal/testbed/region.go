package testbed

import (
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
)

// Register makes a region that is closed when the test ends.
func Register(t testing.TB, memory []byte, access conn.Access) *conn.Region {
	t.Helper()
	region, err := conn.Register(memory, access)
	Must(t, err)
	t.Cleanup(func() { _ = region.Close() })
	return region
}
