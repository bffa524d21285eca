//go:build linux

package programs

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

func kv(t *testing.T, form, addr string, args ...string) *process.Process {
	t.Helper()
	return process.New(t, testenv.Example(t, "kv"), append([]string{form, "-provider", provider, "-addr", addr}, args...)...)
}

func kvPut(t *testing.T, addr, key string, value []byte) *process.Process {
	t.Helper()
	put := kv(t, "put", addr, key)
	put.Cmd.Stdin = bytes.NewReader(value)
	return put.Start()
}

func TestKVWithoutArguments(t *testing.T) {
	t.Parallel()
	out := process.New(t, testenv.Example(t, "kv")).Start().Succeeds()
	process.Contains(t, out, "provider any", "100 bytes, and got the same back in the reply", "1048576 bytes, and got the same back beside the call")
}

func TestKVCommands(t *testing.T) {
	t.Parallel()
	server := kv(t, "server", testenv.HostPort(0), "-max-mib", "1").Start()
	addr := server.Listening()
	large := bed.Payload(1, 600_000)
	kvPut(t, addr, "large", large).Succeeds()
	kv(t, "PUT", addr, "a key", "-timeout", "1m", "--", "-5").Start().Succeeds()
	for key, want := range map[string]string{"large": string(large), "a key": "-5"} {
		got := kv(t, "get", addr, key, "-timeout", "1m").Start().Succeeds()
		if got != want {
			t.Errorf("%s has %d bytes, %.20q", key, len(got), got)
		}
	}
	kvPut(t, addr, "second", large).Fails(1, "the store is full", "-max-mib")
	kv(t, "delete", addr, "large").Start().Succeeds()
	kv(t, "get", addr, "large").Start().Fails(1, "no such key")
	process.Contains(t, kv(t, "stats", addr).Start().Succeeds(), "keys    1\n", "leases  0\n")
	stop(server)
	if server.Complaints() != "" {
		t.Errorf("the server complained: %s", server.Complaints())
	}
}

func TestKVCallsJoinOneTrace(t *testing.T) {
	t.Parallel()
	serverFile, clientFile := traceFile(t), traceFile(t)
	server := kv(t, "server", testenv.HostPort(0), "-trace", serverFile).Start()
	kv(t, "put", server.Listening(), "k", "v", "-trace", clientFile).Start().Succeeds()
	stop(server)
	client := readTrace(t, clientFile)
	chain := slices.Concat(client.named("kv put"), client.named("put"), readTrace(t, serverFile).named("put"))
	if len(chain) != 3 || chain[1].Parent != chain[0].SpanContext || chain[2].Parent != chain[1].SpanContext {
		t.Errorf("the command, the call and the handler have the spans %+v", chain)
	}
}

func TestKVRefusesBadInput(t *testing.T) {
	t.Parallel()
	vacant := bed.VacantAddr(t, bed.Reactor(t, reactor.Config{}))
	for line, why := range map[string]string{
		"fetch k":                         "unknown command",
		"get":                             "get takes KEY",
		"put k v w":                       "put takes KEY [VALUE]",
		"get k -size 1":                   "-size",
		"get k -timeout 0":                "-timeout",
		"get " + strings.Repeat("k", 256): "1 to 255 bytes",
		"server -max-mib 0":               "-max-mib",
		"server -lease -1s":               "-lease",
	} {
		words := strings.Fields(line)
		kv(t, words[0], vacant, words[1:]...).Start().Fails(2, why)
	}
	kvPut(t, vacant, "k", make([]byte, 16<<20+1)).Fails(1, "16 MiB")
	kv(t, "get", vacant, "k", "-timeout", "200ms").Start().Fails(1, vacant, "deadline exceeded")
	process.Contains(t, kv(t, "get", vacant, "-h").Start().Succeeds(), "kv get KEY", "-timeout")
}
