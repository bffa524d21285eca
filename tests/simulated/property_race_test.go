//go:build race

package simulated

// The race detector makes a schedule slow, and has little to find on one goroutine.
func init() { rapidDefaults["checks"] = "100" }
