// Package process runs programs for tests, and leaves none running.
package process

import (
	"bytes"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

// Process is a program and what it has printed. Cmd may be changed before Start.
type Process struct {
	Cmd      *exec.Cmd
	Out, Err Output

	t      testing.TB
	exited chan struct{}
}

// New prepares a program. It gets none of the OTEL_* variables of the test's
// environment, and so exports only where the test says.
func New(t testing.TB, path string, args ...string) *Process {
	p := &Process{Cmd: exec.Command(path, args...), t: t, exited: make(chan struct{})}
	p.Cmd.Stdout, p.Cmd.Stderr = &p.Out, &p.Err
	p.Cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "OTEL_") })
	p.Cmd.WaitDelay = testenv.Patience
	return p
}

// Setenv adds variables of the form NAME=VALUE.
func (p *Process) Setenv(variables ...string) *Process {
	p.Cmd.Env = append(p.Cmd.Env, variables...)
	return p
}

// Start starts the program, which is killed if it outlives the test.
func (p *Process) Start() *Process {
	p.t.Helper()
	bed.Must(p.t, p.Cmd.Start())
	go func() {
		_ = p.Cmd.Wait()
		close(p.exited)
	}()
	p.t.Cleanup(func() {
		_ = p.Cmd.Process.Kill()
		<-p.exited
		if p.t.Failed() {
			p.t.Logf("%v: %v\nstdout: %.2000s\nstderr: %.2000s", p.Cmd, p.Cmd.ProcessState, &p.Out, &p.Err)
		}
	})
	return p
}

// Signal sends the program a signal.
func (p *Process) Signal(s os.Signal) {
	p.t.Helper()
	bed.Must(p.t, p.Cmd.Process.Signal(s))
}

// Exited reports whether the program has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// Await waits for a line of from that has the marker, and returns what follows that.
func (p *Process) Await(from *Output, marker string) (rest string) {
	p.t.Helper()
	bed.Until(p.t, "the program prints "+marker, func() (found bool) {
		exited := p.Exited()
		_, rest, _ = strings.Cut(from.String(), marker)
		rest, _, found = strings.Cut(rest, "\n")
		if !found && exited {
			p.t.Fatalf("%v ended without printing %q", p.Cmd, marker)
		}
		return found
	})
	return rest
}

// Listening waits for a server to announce its address.
func (p *Process) Listening() string {
	p.t.Helper()
	return p.Await(&p.Out, "listening on ")
}

// Succeeds waits for exit status 0, and returns the standard output.
func (p *Process) Succeeds() string {
	p.t.Helper()
	p.Fails(0)
	return p.Out.String()
}

// Wait returns the exit status.
func (p *Process) Wait() int {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(3 * testenv.Patience):
		p.t.Fatalf("%v is still running", p.Cmd)
	}
	return p.Cmd.ProcessState.ExitCode()
}

// Fails waits for an exit status, and wants each phrase on standard error.
func (p *Process) Fails(status int, phrases ...string) {
	p.t.Helper()
	got := p.Wait()
	if got != status {
		p.t.Fatalf("%v: exit status %d, want %d", p.Cmd, got, status)
	}
	Contains(p.t, p.Err.String(), phrases...)
}

// Contains wants each phrase in text.
func Contains(t testing.TB, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("no %q in:\n%.4000s", phrase, text)
		}
	}
}

// Output is a buffer that can be read while the program writes.
type Output struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (o *Output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buffer.Write(p)
}

func (o *Output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buffer.String()
}

// Complaints is standard error without the warnings of a stalled loop, which say
// only that the machine was slow.
func (p *Process) Complaints() string {
	lines := slices.Collect(strings.Lines(p.Err.String()))
	return strings.Join(slices.DeleteFunc(lines, func(line string) bool { return strings.Contains(line, "stalling the loop") }), "")
}
