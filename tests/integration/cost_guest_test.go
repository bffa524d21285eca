//go:build linux && rdmavm

package integration

import (
	"runtime"
	"testing"

	"github.com/rdmareactor/rdmareactor/reactor"
)

func TestPipelinedMessagesShareTheirCgoCalls(t *testing.T) {
	const echoes = 6400
	run := echoLoop(t, reactor.Config{}, 64, 64)
	run(640)
	before := runtime.NumCgoCall()
	run(echoes)
	// Both ends are in this process, and each echo is two messages.
	calls := runtime.NumCgoCall() - before
	t.Logf("%d cgo calls for %d messages", calls, 2*echoes)
	if calls == 0 {
		t.Error("the messages did not pass through rdma-core")
	}
	if calls > 2*echoes/4 {
		t.Errorf("that is more than one for every four")
	}
}
