//go:build linux && compat

package compat

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

// TestWire runs each scenario of the peer program between the two versions. Where the
// changelog names a wire format that the scenario uses, the client may instead be refused.
func TestWire(t *testing.T) {
	begin(t)
	old := filepath.Join(build(t, oldTree, "./"+peerDir), "peer")
	current := filepath.Join(build(t, newTree, "./"+peerDir), "peer")
	list := process.New(t, current).Start().Succeeds()
	if list == "" {
		t.Fatal("the peer lists no scenario")
	}
	for line := range strings.Lines(list) {
		fields := strings.Fields(line)
		scenario, formats := fields[0], fields[1:]
		changed := slices.ContainsFunc(formats, announced.namesWireFormat)
		play := func(roles, serverProgram, clientProgram string, mayRefuse bool) {
			t.Run(scenario+"/"+roles, func(t *testing.T) {
				t.Parallel()
				server := process.New(t, serverProgram, scenario)
				input, err := server.Cmd.StdinPipe()
				bed.Must(t, err)
				server.Start()
				client := process.New(t, clientProgram, scenario, server.Listening()).Start()
				if client.Wait() == 0 {
					_ = input.Close()
					server.Succeeds()
					return
				}
				if !mayRefuse {
					t.Fatalf("the versions do not understand each other; mend that, or write \"wire format of `%s`\" in CHANGELOG.md", formats[0])
				}
				// The peer's other statuses are for wrong bytes and for a hang.
				const failedCall = 1
				client.Fails(failedCall, "version")
			})
		}
		play("old-server", old, current, changed)
		play("old-client", current, old, changed)
		if changed {
			play("both-new", current, current, false)
		}
	}
}
