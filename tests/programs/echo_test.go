//go:build linux

package programs

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"syscall"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

var provider = testenv.Provider().Name()

// echo prepares a form of the program, on the provider under test unless args name another.
func echo(t *testing.T, form string, args ...string) *process.Process {
	t.Helper()
	return process.New(t, testenv.Example(t, "echo"), append([]string{form, "-provider", provider}, args...)...)
}

func echoServer(t *testing.T, args ...string) (server *process.Process, addr string) {
	t.Helper()
	server = echo(t, "server", append([]string{"-addr", testenv.HostPort(0)}, args...)...).Start()
	return server, server.Listening()
}

func stop(server *process.Process) {
	server.Signal(syscall.SIGTERM)
	server.Succeeds()
}

func TestEchoWithoutArguments(t *testing.T) {
	t.Parallel()
	out := process.New(t, testenv.Example(t, "echo")).Start().Succeeds()
	// An emulated machine can miss RDMA's head start, which is then a fair fallback.
	want := provider
	if strings.Contains(out, "no answer within its head start") {
		want = "iwarp"
	}
	process.Contains(t, out, "provider    "+want, "round trip  p50 ",
		"client: rdma.connect", "Idle → ResolvingAddr", "ResolvingAddr → ResolvingRoute", "ResolvingRoute → Connecting", "Connecting → Established",
		"server: rdma.accept", "Idle → Requested", "Requested → Accepting", "Accepting → Established",
		"client: rdma.close", "server: rdma.close")
	n := strings.Count(out, "Flushing → Closed")
	if n != 2 {
		t.Errorf("%d ends reach Closed", n)
	}
	explained := strings.Contains(out, "because ")
	if explained != (want == "iwarp") {
		t.Errorf("on %s, a fallback is explained: %v", want, explained)
	}
	if strings.Contains(out, "\x1b") {
		t.Error("a pipe gets colours")
	}
}

func TestClientCountsEveryMessage(t *testing.T) {
	t.Parallel()
	server, addr := echoServer(t)
	for _, c := range []struct{ n, size, conns, inflight int }{
		{bed.Scale(2000, 100), 64, 8, 32},
		{10, 0, 1, 100},
		// These fill the backlog.
		{bed.Scale(20, 6), 1<<20 + 1, 1, 20},
	} {
		args := strings.Fields(fmt.Sprintf("-json -addr %s -n %d -size %d -conns %d -inflight %d", addr, c.n, c.size, c.conns, c.inflight))
		client := echo(t, "client", args...).Start()
		var got map[string]float64
		bed.Must(t, json.Unmarshal([]byte(client.Succeeds()), &got))
		if got["messages"] != float64(c.n*c.conns) || got["p50_us"] <= 0 || got["p99_us"] < got["p50_us"] || got["msgs_per_s"] <= 0 {
			t.Errorf("%+v gave %v", c, got)
		}
		noise := client.Complaints()
		if noise != "" {
			t.Errorf("standard error is no terminal, and got %q", noise)
		}
	}
	stop(server)
}

func TestSignalsCloseTheServerGracefully(t *testing.T) {
	t.Parallel()
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
		t.Run(signal.String(), func(t *testing.T) {
			file := traceFile(t)
			server, addr := echoServer(t, "-trace", file)
			client := echo(t, "client", "-addr", addr, "-n", "3", "-conns", "2", "-hold", "1h").Start()
			client.Await(&client.Out, "throughput")
			server.Signal(signal)
			server.Succeeds()
			client.Fails(1, "while holding: the server closed the connection")
			spans := readTrace(t, file)
			n := len(spans.named("Draining → Disconnecting"))
			if n != 2 {
				t.Errorf("%d of 2 connections drained", n)
			}
			for _, s := range spans.named("rdma.close") {
				if s.Status.Code == "Error" {
					t.Errorf("a close failed: %s", s.Status.Description)
				}
			}
		})
	}
}

func TestHoldEndsCleanly(t *testing.T) {
	t.Parallel()
	server, addr := echoServer(t)
	echo(t, "client", "-addr", addr, "-n", "0", "-hold", "10ms").Start().Succeeds()
	client := echo(t, "client", "-addr", addr, "-n", "1", "-hold", "1h").Start()
	client.Await(&client.Out, "throughput")
	client.Signal(syscall.SIGINT)
	client.Succeeds()
	stop(server)
	if strings.Contains(server.Err.String(), "connection failed") {
		t.Error("the server saw a failure")
	}
}

func TestDebugServesTheStatusPage(t *testing.T) {
	t.Parallel()
	server, addr := echoServer(t, "-debug", "127.0.0.1:0")
	request, err := http.NewRequestWithContext(bed.Context(t), http.MethodGet, server.Await(&server.Out, "status page at "), nil)
	bed.Must(t, err)
	response, err := http.DefaultClient.Do(request)
	bed.Must(t, err)
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	bed.Must(t, err)
	process.Contains(t, response.Status+string(page), "200 OK", addr)
	stop(server)
}
