//go:build linux

package main

import (
	"bufio"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

var provider = "-provider=" + testenv.Provider().Name()

// run expects the program to exit with a status, having printed each of want.
func run(t *testing.T, status int, args []string, want ...string) string {
	t.Helper()
	program := testenv.Example(t, "grpc")
	cmd := exec.CommandContext(testbed.Context(t), program, args...)
	output, err := cmd.CombinedOutput()
	if cmd.ProcessState.ExitCode() != status {
		t.Fatalf("%q ended with %v, want status %d:\n%s", args, err, status, output)
	}
	for _, text := range want {
		if !strings.Contains(string(output), text) {
			t.Errorf("%q did not print %q:\n%s", args, text, output)
		}
	}
	return string(output)
}

// serve starts a server, which must end cleanly on a signal after the test.
func serve(t *testing.T, flags ...string) endpoint {
	t.Helper()
	cmd := exec.Command(testenv.Example(t, "grpc"), append([]string{"server", provider, "-addr", testenv.HostPort(0)}, flags...)...)
	var log strings.Builder
	cmd.Stderr = io.MultiWriter(os.Stderr, &log)
	output, err := cmd.StdoutPipe()
	testbed.Must(t, err)
	testbed.Must(t, cmd.Start())
	t.Cleanup(func() {
		testbed.Must(t, cmd.Process.Signal(syscall.SIGTERM))
		testbed.Must(t, cmd.Wait())
		if strings.Contains(log.String(), "connection failed") {
			t.Error("a client exited before its close had reached the server")
		}
	})
	line, err := bufio.NewReader(output).ReadString('\n')
	testbed.Must(t, err)
	at, err := parseEndpoint(strings.Fields(line)[2])
	testbed.Must(t, err)
	return at
}

func TestDemo(t *testing.T) {
	var args []string
	if testenv.InGuest() {
		args = []string{provider, "-host", testenv.Addr().String(), "-budget=10s"}
	}
	output := run(t, 0, args, "falling back to TCP", "over TCP: 50 unary calls", "over TCP: 1 streaming call")
	if strings.Count(output, "over RDMA: 50 unary calls") != 3 || strings.Count(output, "over RDMA: 1 streaming call") != 3 {
		t.Errorf("RDMA did not carry its share:\n%s", output)
	}
}

func TestClientAndServers(t *testing.T) {
	a, b := serve(t), serve(t)
	r := testbed.Reactor(t, reactor.Config{})
	client := func(args ...string) []string { return append([]string{"client", provider, "-calls=10"}, args...) }

	t.Run("round robin", func(t *testing.T) {
		output := run(t, 0, client("-budget=10s", "-addr", a.String(), "-addr", b.String()),
			a.rdma+" over RDMA: 5 unary", b.rdma+" over RDMA: 5 unary", a.rdma+" over RDMA: 1 streaming", b.rdma+" over RDMA: 1 streaming")
		if strings.Contains(output, "TCP") {
			t.Errorf("fell back for no reason:\n%s", output)
		}
	})
	t.Run("silent RDMA", func(t *testing.T) {
		silent := testbed.Listen(t, r, conn.Config{OnRequest: func(*conn.Request) {}, HandshakeTimeout: testenv.Patience})
		run(t, 0, client("-budget=100ms", "-addr", silent.Addr().String()+","+a.tcp),
			"falling back to TCP at "+a.tcp, "deadline exceeded", a.tcp+" over TCP: 10 unary")
	})
	t.Run("nobody there", func(t *testing.T) {
		vacant := testbed.VacantAddr(t, r)
		run(t, 1, client("-addr", vacant+","+vacant), "dial rdma", "dial tcp")
	})
	if testenv.Provider().Name() != "ibv" {
		// This build has no rdma-core.
		t.Run("no RDMA here", func(t *testing.T) {
			run(t, 0, client("-provider=ibv", "-addr", a.String()), "falling back to TCP for every server", a.tcp+" over TCP: 10 unary")
		})
	}
}

func TestNative(t *testing.T) {
	output := run(t, 0, []string{"-native", provider, "-host", testenv.Addr().String(), "-budget=10s", "-calls=40"}, "over TCP: 20 unary calls")
	if len(regexp.MustCompile(`over native RDMA: \d+ unary`).FindAllString(output, -1)) != 2 {
		t.Errorf("both servers should have answered natively:\n%s", output)
	}
	a := serve(t, "-native")
	client := []string{"client", "-native", provider, "-calls=10"}
	run(t, 0, append(client, "-budget=10s", "-addr", a.String()), a.rdma+" over native RDMA: 10 unary", a.rdma+" over native RDMA: 1 streaming")
	vacant := testbed.VacantAddr(t, testbed.Reactor(t, reactor.Config{}))
	run(t, 0, append(client, "-budget=100ms", "-addr", vacant+","+a.tcp), "falling back to TCP", a.tcp+" over TCP: 10 unary")
}

func TestUsage(t *testing.T) {
	run(t, 0, []string{"client", "-h"}, "-budget")
	run(t, 2, []string{"serve"}, "unknown command")
	run(t, 2, []string{"client", "-addr", "7471"}, "HOST:PORT")
	run(t, 2, []string{"client", "-calls", "0"}, "-calls")
	run(t, 2, []string{"server", "-addr", "127.0.0.1:65535"}, "no port follows")
}

func TestTCPDefaultsToTheNextPort(t *testing.T) {
	for text, want := range map[string]endpoint{
		"LocalHost:7471":        {"localhost:7471", "localhost:7472"},
		"[::1]:0":               {"[::1]:0", "[::1]:0"},
		"[::1]:5, 127.0.0.1:99": {"[::1]:5", "127.0.0.1:99"},
	} {
		got, err := parseEndpoint(text)
		if got != want || err != nil {
			t.Errorf("%q gave %v, %v", text, got, err)
		}
	}
}
