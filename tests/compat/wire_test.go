//go:build linux

package compat

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

// TestWire runs each scenario of the peer program between the two versions.
func TestWire(t *testing.T) {
	oldTree, newTree := trees(t)
	old := filepath.Join(build(t, oldTree, "./"+peerDir), "peer")
	current := filepath.Join(build(t, newTree, "./"+peerDir), "peer")
	scenarios := strings.Fields(process.New(t, current).Start().Succeeds())
	if len(scenarios) == 0 {
		t.Fatal("the peer lists no scenario")
	}
	for _, scenario := range scenarios {
		for roles, programs := range map[string][2]string{"old-server": {old, current}, "old-client": {current, old}} {
			t.Run(scenario+"/"+roles, func(t *testing.T) {
				t.Parallel()
				server := process.New(t, programs[0], scenario).Start()
				process.New(t, programs[1], scenario, server.Listening()).Start().Succeeds()
				server.Succeeds()
			})
		}
		if scenario == "small" || scenario == "server-closes" || scenario == "stream" || scenario == "calls" {
			t.Run(scenario+"/old-server-in-a-race", func(t *testing.T) {
				t.Parallel()
				// A second address makes the dialler offer version 2. Nothing listens there.
				server := process.New(t, old, scenario).Start()
				addr := server.Listening()
				process.New(t, current, scenario, addr+","+strings.Replace(addr, "127.0.0.1", "127.0.0.2", 1)).Start().Succeeds()
				server.Succeeds()
			})
		}
	}
}
