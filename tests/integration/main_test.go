//go:build linux

package integration

import (
	"log"
	"os"
	"testing"
)

// TestMain turns the test binary into a server for the tests that need a second process.
func TestMain(m *testing.M) {
	if addr := os.Getenv(serveVariable); addr != "" {
		serveUntilKilled(addr)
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
