//go:build linux

package programs

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

// pipeThrough wants a client to print exactly the size bytes that it is given.
func pipeThrough(t *testing.T, client *process.Process, size int) {
	t.Helper()
	got, want := sha256.New(), sha256.New()
	client.Cmd.Stdin = io.LimitReader(rand.NewChaCha8([32]byte{1}), int64(size))
	client.Cmd.Stdout = got
	client.Start().Succeeds()
	_, _ = io.CopyN(want, rand.NewChaCha8([32]byte{1}), int64(size))
	if !bytes.Equal(got.Sum(nil), want.Sum(nil)) {
		t.Errorf("%d bytes did not come back as they were", size)
	}
}

func pipe(t *testing.T) (r, w *os.File) {
	r, w, err := os.Pipe()
	bed.Must(t, err)
	t.Cleanup(func() { _, _ = r.Close(), w.Close() })
	return r, w
}

func TestFileComesBackIdentical(t *testing.T) {
	t.Parallel()
	server, addr := echoServer(t)
	for _, size := range []int{0, bed.Scale(100e6, 2e6)} {
		pipeThrough(t, echo(t, "client", "-addr", addr, "-stdin"), size)
	}
	stop(server)
}

func TestStdinAnswersEachLineAtOnce(t *testing.T) {
	t.Parallel()
	_, addr := echoServer(t)
	client := echo(t, "client", "-addr", addr, "-stdin")
	keyboard, err := client.Cmd.StdinPipe()
	bed.Must(t, err)
	client.Start()
	for _, line := range []string{"one", "two"} {
		_, err := io.WriteString(keyboard, line+"\n")
		bed.Must(t, err)
		client.Await(&client.Out, line)
	}
	bed.Must(t, keyboard.Close())
	got := client.Succeeds()
	if got != "one\ntwo\n" {
		t.Errorf("got %q", got)
	}
}

func TestSlowOutputStopsTheInput(t *testing.T) {
	t.Parallel()
	_, addr := echoServer(t)
	client := echo(t, "client", "-addr", addr, "-stdin")
	stdin, input := pipe(t)
	output, stdout := pipe(t)
	client.Cmd.Stdin, client.Cmd.Stdout = stdin, stdout
	client.Start()
	bed.Must(t, stdout.Close())

	// The first byte shows that the client is running. Nothing more is read until
	// it has refused input for a while, which a slow machine can only hasten.
	data := bed.Payload(1, 8<<20)
	taken, err := input.Write(data[:1])
	bed.Must(t, err)
	bed.Must(t, output.SetReadDeadline(time.Now().Add(3*testenv.Patience)))
	_, err = output.Read(make([]byte, 1))
	bed.Must(t, err)
	for n := 1; n > 0; taken += n {
		bed.Must(t, input.SetWriteDeadline(time.Now().Add(250*time.Millisecond)))
		n, err = input.Write(data[taken:])
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatalf("the client took all the input although nobody reads its output: %v", err)
		}
	}
	bed.Must(t, input.Close())
	got, err := io.ReadAll(output)
	bed.Must(t, err)
	client.Succeeds()
	if !bytes.Equal(got, data[1:taken]) {
		t.Errorf("of %d bytes, %d came back, or changed", taken, 1+len(got))
	}
}
