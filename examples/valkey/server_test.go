//go:build linux && rdmavm

package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	valkeygo "github.com/valkey-io/valkey-go"

	"github.com/rdmareactor/rdmareactor/conn/valkey"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const (
	// buildVariable names the folder that has a valkey-server which was built with RDMA.
	buildVariable = "RDMAREACTOR_TEST_VALKEY"
	serverPort    = 6379
	stopTime      = 5 * time.Second
)

// startValkey starts a server that has no TCP port.
func startValkey(t *testing.T) *os.Process {
	t.Helper()
	folder := os.Getenv(buildVariable)
	if folder == "" {
		t.Skip(buildVariable + " names no build of Valkey")
	}
	host, port := testenv.Addr().String(), fmt.Sprint(serverPort)
	args := []string{"--port", "0", "--save", "", "--protected-mode", "no", "--unixsocket", filepath.Join(t.TempDir(), "socket")}
	module := filepath.Join(folder, "valkey-rdma.so")
	_, err := os.Stat(module)
	if err == nil {
		args = append(args, "--loadmodule", module, "port="+port, "bind="+host)
	} else {
		args = append(args, "--rdma-port", port, "--rdma-bind", host)
	}
	server := exec.CommandContext(t.Context(), filepath.Join(folder, "valkey-server"), args...)
	output, err := server.StdoutPipe()
	testbed.Must(t, errors.Join(err, server.Start()))
	ready, ended := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(ended)
		announce := sync.OnceFunc(func() { close(ready) })
		for lines := bufio.NewScanner(output); lines.Scan(); {
			t.Log(lines.Text())
			if strings.Contains(lines.Text(), "Ready to accept") {
				announce()
			}
		}
		_ = server.Wait()
	}()
	t.Cleanup(func() { <-ended })
	testbed.Receive(t, ready)
	return server.Process
}

func whileStopped(server *os.Process, work func()) error {
	err := server.Signal(syscall.SIGSTOP)
	work()
	time.Sleep(stopTime)
	return errors.Join(err, server.Signal(syscall.SIGCONT))
}

func TestRealServer(t *testing.T) {
	server, addr := startValkey(t), testenv.HostPort(serverPort)
	dialer := &valkey.Dialer{Reactor: testbed.Reactor(t, reactor.Config{})}

	t.Run("the example", func(t *testing.T) {
		status, output := runExample(t, "client", "-provider", "ibv", "-addr", addr, "-timeout", "5m")
		t.Log(output)
		if status != 0 || !strings.Contains(output, "by RDMA") {
			t.Errorf("status %d", status)
		}
	})
	t.Run("50 clients and a stop", func(t *testing.T) {
		finished := make(chan error, 1)
		var connected atomic.Int32
		dial := func(ctx context.Context, network, addr string) (net.Conn, error) {
			defer connected.Add(1)
			return dialer.DialContext(ctx, network, addr)
		}
		go func() { finished <- run(t.Context(), dial, settings{addr, 50, 300_000, 5 * time.Minute}) }()
		// In the guest, the server takes up to a second for each connection.
		for connected.Load() < 50 && len(finished) == 0 {
			time.Sleep(100 * time.Millisecond)
		}
		if len(finished) > 0 {
			t.Error("the clients ended before the server was stopped")
		}
		testbed.Must(t, errors.Join(whileStopped(server, func() {}), <-finished))
	})
	t.Run("a dial gives up during a stop", func(t *testing.T) {
		testbed.Must(t, whileStopped(server, func() {
			ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
			defer cancel()
			_, err := dialer.DialContext(ctx, "tcp", addr)
			if !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("got %v", err)
			}
		}))
		// A withdrawn request would crash the server at its first keepalive, and fail what follows.
		time.Sleep(stopTime)
		testbed.Idle(t, dialer.Reactor)
	})
	t.Run("more Writes than receives during a stop", func(t *testing.T) {
		const writes = 3000
		c, err := dialer.DialContext(testbed.Context(t), "tcp", addr)
		testbed.Must(t, err)
		defer c.Close()
		testbed.Must(t, whileStopped(server, func() {
			for range writes {
				_, _ = fmt.Fprint(c, "INCR writes\r\n")
				time.Sleep(2 * time.Millisecond)
			}
		}))
		testbed.Must(t, c.SetDeadline(time.Now().Add(testenv.Patience)))
		replies := bufio.NewScanner(c)
		for i := range writes {
			if !replies.Scan() || replies.Text() != fmt.Sprint(":", i+1) {
				t.Fatalf("reply %d is %q: %v", i, replies.Text(), replies.Err())
			}
		}
		_, err = fmt.Fprint(c, "QUIT\r\n")
		// The server disconnects without waiting for its reply to be sent, so that may be missing.
		replies.Scan()
		if err != nil || replies.Scan() || replies.Err() != nil {
			t.Errorf("QUIT did not end in io.EOF: %v, %v", err, replies.Err())
		}
	})
	t.Run("valkey-go sees a command that a Close has followed", func(t *testing.T) {
		c, err := dialer.DialContext(testbed.Context(t), "tcp", addr)
		testbed.Must(t, err)
		_, err = fmt.Fprint(c, "SET last words\r\n")
		testbed.Must(t, errors.Join(err, c.Close()))
		client, err := valkeygo.NewClient(valkeygo.ClientOption{
			InitAddress: []string{addr}, DialCtxFn: dialer.DialWithOptions, Dialer: net.Dialer{Timeout: testenv.Patience},
		})
		testbed.Must(t, err)
		defer client.Close()
		got, err := client.Do(context.Background(), client.B().Get().Key("last").Build()).ToString()
		if got != "words" {
			t.Errorf("got %q and %v", got, err)
		}
	})
}
