//go:build linux

package integration

import (
	"log"
	"os"
	"testing"
)

// TestMain turns the test binary into a server for the tests that need a second process.
func TestMain(m *testing.M) {
	victim := os.Getenv(serveVariable)
	if victim != "" {
		serveUntilKilled(victim)
	}
	addr := os.Getenv(serverVariable)
	if addr == "" {
		m.Run()
		return
	}
	err := serveEchoes(addr)
	if err != nil {
		log.Fatal(err)
	}
}
