//go:build linux

package failure

import (
	"bytes"
	"fmt"
	"io"
	"log"
	"os"
	"syscall"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

const (
	// serverVariable makes the test binary an echo server, on the address it holds.
	serverVariable = "RDMAREACTOR_TEST_SERVER"
	// isolatedVariable tells a test that the process is its own.
	isolatedVariable = "RDMAREACTOR_TEST_ISOLATED"
)

func TestMain(m *testing.M) {
	addr := os.Getenv(serverVariable)
	if addr == "" {
		m.Run()
	} else {
		err := serve(addr)
		if err != nil {
			log.Fatal(err)
		}
	}
}

// serve echoes until its input ends, so that it cannot outlive its parent.
func serve(addr string) error {
	r, err := reactor.New(reactor.Config{Provider: testenv.Provider()})
	if err != nil {
		return err
	}
	ln, err := conn.Listen(r, addr, conn.Config{OnMessage: bed.Echo, HeartbeatTimeout: -1})
	if err != nil {
		return err
	}
	fmt.Println("listening on", ln.Addr())
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

// remote is an echo server in a process that can be frozen and killed.
type remote struct {
	*process.Process
	addr string
}

func startRemote(t *testing.T) remote {
	t.Helper()
	p := process.New(t, os.Args[0]).Setenv(serverVariable + "=" + testenv.HostPort(0))
	_, err := p.Cmd.StdinPipe()
	bed.Must(t, err)
	return remote{p, p.Start().Listening()}
}

func (r remote) freeze(t *testing.T) {
	t.Helper()
	r.Signal(syscall.SIGSTOP)
	bed.Until(t, "the peer has stopped", func() bool {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", r.Cmd.Process.Pid))
		return err == nil && bytes.Contains(status, []byte("T (stopped)"))
	})
}

// isolated reports whether the test has a process to itself. If not, it runs the
// test in one, as the arguments of the given command.
func isolated(t *testing.T, command ...string) bool {
	t.Helper()
	if os.Getenv(isolatedVariable) != "" {
		return true
	}
	command = append(command, os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	output := process.New(t, command[0], command[1:]...).Setenv(isolatedVariable + "=1").Start().Succeeds()
	process.Contains(t, output, "--- PASS: "+t.Name())
	return false
}
