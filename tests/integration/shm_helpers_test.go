//go:build linux

package integration

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

const (
	// serverVariable makes the test binary an echo server, on the address it holds.
	serverVariable = "RDMAREACTOR_TEST_SERVER"
	// usersVariable holds a user id that the server shares memory with.
	usersVariable = "RDMAREACTOR_TEST_USER"
)

var on = reactor.Config{SharedMemory: reactor.SharedMemoryOn}

// serveEchoes echoes until its input ends, so that it cannot outlive its parent.
func serveEchoes(addr string) error {
	cfg := on
	cfg.Provider = testenv.Provider()
	user, parseErr := strconv.Atoi(os.Getenv(usersVariable))
	if parseErr == nil {
		cfg.SharedMemoryUsers = []int{user}
	}
	r, err := reactor.New(bed.PairedIfAsked(cfg))
	if err != nil {
		return err
	}
	ln, err := conn.Listen(r, addr, conn.Config{OnMessage: bed.Echo})
	if err != nil {
		return err
	}
	fmt.Println("listening on", ln.Addr())
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

// startEchoServer returns the address of an echo server in the process p.
func startEchoServer(t *testing.T, p *process.Process, addr string) string {
	t.Helper()
	_, err := p.Setenv(serverVariable + "=" + addr).Cmd.StdinPipe()
	bed.Must(t, err)
	return p.Start().Listening()
}

func dial(t *testing.T, r *reactor.Reactor, addr string, cfg conn.Config) bed.End {
	t.Helper()
	e := bed.End{Recorder: bed.Record(&cfg)}
	var err error
	e.Conn, err = conn.Dial(bed.Context(t), r, addr, cfg)
	bed.Must(t, err)
	return e
}

func echoOn(t *testing.T, e bed.End, times int) {
	t.Helper()
	for i := range times {
		message := bed.Payload(i, 64)
		bed.Must(t, e.Send(message))
		e.Expect(t, message)
	}
}

// share keeps a connection to an echo server busy until it uses shared memory.
func share(t *testing.T, e bed.End) {
	t.Helper()
	bed.Until(t, "the connection uses shared memory", func() bool {
		echoOn(t, e, 60)
		return e.Info().SharedMemory
	})
	echoOn(t, e, 10)
}

// burst echoes enough frames to be offered rings. They go together, because on a slow
// machine round trips may be too few in a second.
func burst(t *testing.T, e bed.End) {
	t.Helper()
	// Two of these do not fit in one frame.
	const count, size = 60, 2100
	for i := range count {
		bed.Must(t, e.Send(bed.Payload(i, size)))
	}
	for i := range count {
		e.Expect(t, bed.Payload(i, size))
	}
}

// shareForGood is share, and then keeps the connection from resting until the test ends.
func shareForGood(t *testing.T, e bed.End) {
	t.Helper()
	bed.Until(t, "the connection uses shared memory", func() bool {
		burst(t, e)
		return e.Info().SharedMemory
	})
	go func() {
		for tick := time.Tick(2 * time.Second); t.Context().Err() == nil && e.Send(nil) == nil; {
			select {
			case <-tick:
			case <-t.Context().Done():
			}
		}
	}()
}

// mappings returns the lines of this process's rings in its memory map.
func mappings(t *testing.T) []string { return mappingsOf(t, "rings") }

func mappingsOf(t *testing.T, name string) (lines []string) {
	t.Helper()
	all, err := os.ReadFile("/proc/self/maps")
	bed.Must(t, err)
	for line := range bytes.Lines(all) {
		if bytes.Contains(line, []byte("memfd:rdmareactor-"+name)) {
			lines = append(lines, string(line))
		}
	}
	return lines
}

func awaitMappings(t *testing.T, n int) {
	t.Helper()
	bed.Until(t, fmt.Sprint(n, " rings are mapped"), func() bool { return len(mappings(t)) == n })
	if n == 0 {
		bed.Until(t, "no doorbell is mapped", func() bool { return len(mappingsOf(t, "doorbells")) == 0 })
	}
}

func descriptors(t *testing.T) int {
	t.Helper()
	all, err := os.ReadDir("/proc/self/fd")
	bed.Must(t, err)
	return len(all)
}
