//go:build linux

package programs

import (
	"bytes"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

// fakeServer listens in the test's own process.
func fakeServer(t *testing.T, cfg conn.Config) (addr string) {
	return bed.Listen(t, bed.Reactor(t, reactor.Config{}), cfg).Addr().String()
}

func TestBadInputNamesTheCauseAndTheRemedy(t *testing.T) {
	t.Parallel()
	small := fakeServer(t, conn.Config{MaxMessageSize: 1000, OnMessage: bed.Echo})
	for _, c := range []struct {
		args    string
		status  int
		phrases []string
	}{
		{"client -addr nonsense", 1, []string{`malformed address "nonsense"`, "write HOST:PORT"}},
		{"server -addr 127.0.0.1:70000", 1, []string{"malformed address", "0 to 65535"}},
		{"server -addr " + small, 1, []string{"address already in use", "another port"}},
		{"server -debug nonsense", 1, []string{"-debug", "missing port"}},
		{"client -size 67108865", 2, []string{"message too large", "at most 67108864"}},
		{"client -size 1001 -addr " + small, 1, []string{"message too large", "takes 1000", "split it"}},
		{"client -conns 0", 2, []string{"-conns is 0", "use 1 to"}},
		{"client -stdin -json", 2, []string{"-json does not go with -stdin"}},
		{"client -provider tcp", 2, []string{"unknown provider", "any, ibv or iwarp"}},
		{"client -trace " + filepath.Join(t.TempDir(), "absent", "file"), 1, []string{"-trace", "no such file"}},
		{"serve", 2, []string{`unknown command "serve"`}},
	} {
		args := strings.Fields(c.args)
		echo(t, args[0], args[1:]...).Start().Fails(c.status, c.phrases...)
	}
}

func TestDialGivesUpWithItsLastCause(t *testing.T) {
	t.Parallel()
	addr := bed.VacantAddr(t, bed.Reactor(t, reactor.Config{}))
	echo(t, "client", "-addr", addr, "-timeout", "100ms").Start().Fails(1, "dial "+addr, "deadline exceeded", "attempt")

	file := traceFile(t)
	client := echo(t, "client", "-addr", addr, "-timeout", "1h", "-trace", file).Start()
	bed.Until(t, "an attempt has failed", func() bool { return len(readTrace(t, file).named("Flushing → Backoff")) > 0 })
	client.Signal(syscall.SIGINT)
	client.Fails(1, "dial "+addr, "in Connecting on ", "REJECTED")
}

func TestWrongEchoFails(t *testing.T) {
	t.Parallel()
	var first []byte
	for name, c := range map[string]struct {
		answer func(*conn.Conn, []byte)
		flags  string
		phrase string
	}{
		"last byte": {func(c *conn.Conn, m []byte) {
			m[len(m)-1]++
			_ = c.Send(m)
		}, "-size 50000", "wrong echo: byte 49999 of 50000"},
		"short":  {func(c *conn.Conn, m []byte) { _ = c.Send(m[1:]) }, "", "wrong echo: 63 bytes came back for 64"},
		"stdin":  {func(c *conn.Conn, m []byte) { _ = c.Send(bytes.ToUpper(m)) }, "-stdin", "wrong echo: byte 0"},
		"twice":  {func(c *conn.Conn, m []byte) { _, _ = c.Send(m), c.Send(m) }, "-n 1", "a message that it was not sent"},
		"closed": {func(c *conn.Conn, _ []byte) { _ = c.Close() }, "", "after 0 of 1000 echoes: the server closed"},
		"stale": {func(c *conn.Conn, m []byte) {
			if first == nil {
				first = m
			}
			_ = c.Send(first)
		}, "", "message 2: wrong echo"},
	} {
		t.Run(name, func(t *testing.T) {
			addr := fakeServer(t, conn.Config{OnMessage: func(to *conn.Conn, m conn.Message) { c.answer(to, bytes.Clone(m.Bytes())) }})
			client := echo(t, "client", append(strings.Fields(c.flags), "-addr", addr)...)
			client.Cmd.Stdin = strings.NewReader("text")
			client.Start().Fails(1, c.phrase)
		})
	}
}

func TestKilledServerFailsItsClients(t *testing.T) {
	t.Parallel()
	server, addr := echoServer(t)
	file := traceFile(t)
	busy := echo(t, "client", "-addr", addr, "-n", "1000000000", "-trace", file).Start()
	typing := echo(t, "client", "-addr", addr, "-stdin")
	stdin, keyboard := pipe(t)
	typing.Cmd.Stdin = stdin
	_, err := keyboard.WriteString("hello\n")
	bed.Must(t, err)
	typing.Start().Await(&typing.Out, "hello")
	bed.Until(t, "the client has connected", func() bool { return len(readTrace(t, file).named("rdma.connect")) > 0 })

	server.Signal(syscall.SIGKILL)
	busy.Fails(1, "connection failed: ")
	typing.Fails(1, "after 6 bytes: connection failed: ")
}

func TestInterruptedRunFails(t *testing.T) {
	t.Parallel()
	asked := make(chan struct{})
	tell := sync.OnceFunc(func() { close(asked) })
	client := echo(t, "client", "-addr", fakeServer(t, conn.Config{OnMessage: func(*conn.Conn, conn.Message) { tell() }})).Start()
	bed.Receive(t, asked)
	client.Signal(syscall.SIGTERM)
	client.Fails(1, "after 0 of 1000 echoes", "terminated")
}

func TestIbvSaysWhatIsMissing(t *testing.T) {
	t.Parallel()
	if testenv.InGuest() {
		t.Skip("the guest's programs have ibv built in; TestHiddenDevices covers them")
	}
	phrases := []string{"not built in", "-tags ibverbs"}
	echo(t, "server", "-provider", "IBV").Start().Fails(1, phrases...)
	process.New(t, testenv.Example(t, "echo"), "-provider", "ibv").Start().Fails(1, phrases...)
	process.New(t, testenv.Example(t, "devices"), "-provider", "ibv").Start().Fails(1, phrases...)
}
