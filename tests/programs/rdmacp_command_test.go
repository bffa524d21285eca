//go:build linux && !rdmavm

package rdmacp

// These tests would be slow in the guest.

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

func TestMistakes(t *testing.T) {
	file, out := newFile(t, "file", 10), newOut(t)
	bed.Must(t, os.WriteFile(filepath.Join(filepath.Dir(file), "secret"), nil, 0o600))
	server, addrs := serve(t, file)
	get(t, addrs, "secret", out).Fails(1, `no file "secret"`)
	get(t, addrs, "..", out).Fails(1, `no file ".."`)
	get(t, addrs, file, out).Fails(2, "not a base name")
	get(t, addrs, "file").Fails(2, "OUT")
	get(t, "nowhere", "file", out).Fails(1, "HOST:PORT")
	get(t, addrs, "file", "/dev/null").Fails(1, "not a regular file")
	get(t, addrs, "file", filepath.Join(out, "below")).Fails(1, "no such file or directory")
	bed.Must(t, os.Remove(file))
	get(t, addrs, "file", out).Fails(1, "no such file or directory")
	stop(server)
	get(t, addrs, "-timeout", "300ms", "file", out).Fails(1, strings.Split(addrs, ",")...)
	leaves(t, out)

	serves := func(paths ...string) *process.Process {
		return command(t, words(t, "serve", testenv.HostPort(0), paths...)).Start()
	}
	serves().Fails(2, "name the files")
	serves(file).Fails(1, "no such file")
	serves(t.TempDir()).Fails(1, "not a regular file")
	serves(newFile(t, "twin", 1), newFile(t, "twin", 2)).Fails(2, "same base name")
}

// A limit on a file's size stands in for a full disk here. The namespace tests fill one.
func TestResuming(t *testing.T) {
	const size, kept = 3 << 20, 1 << 20
	for name, c := range map[string]struct {
		meanwhile func(source, part string) error
		phrase    string
		moved     int
	}{
		"unchanged":      {func(_, _ string) error { return nil }, "resuming after 1048576", size - kept},
		"source changed": {func(source, _ string) error { return os.WriteFile(source, bed.Payload(1, size), 0) }, "source has changed", size},
		"part damaged":   {func(_, part string) error { return os.WriteFile(part, make([]byte, kept), 0) }, "damaged", 2*size - kept},
	} {
		t.Run(name, func(t *testing.T) {
			file, out := newFile(t, "file", size), newOut(t)
			bed.Must(t, os.WriteFile(out, []byte("old"), 0o600))
			server, addrs := serve(t, file)
			under(t, fmt.Sprintf("ulimit -f %d; exec", kept/512), words(t, "get", addrs, "file", out)...).Fails(1, "file too large", "the same command continues")
			if old, _ := os.ReadFile(out); string(old) != "old" {
				t.Fatal("the failed copy has touched the old file")
			}
			stop(server)
			bed.Must(t, c.meanwhile(file, partOf(out)))
			_, addrs = serve(t, file)
			p := get(t, addrs, "file", out)
			if links := copies(t, p, file, out); links[0]+links[1] != c.moved {
				t.Errorf("the links carried %v; want %d in all", links, c.moved)
			}
			process.Contains(t, p.Err.String(), c.phrase)
		})
	}
}

func TestServerThatStops(t *testing.T) {
	out := newOut(t)
	server, addrs := serve(t, hugeFile(t))
	p := get(t, addrs, "-timeout", "2s", "file", out)
	reaches(t, out, 1)
	stop(server)
	p.Fails(1, "the same command continues")
}

func TestProgressBarOnATerminal(t *testing.T) {
	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	bed.Must(t, err)
	defer terminal.Close()
	bed.Must(t, unix.IoctlSetPointerInt(int(terminal.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(terminal.Fd()), unix.TIOCGPTN)
	bed.Must(t, err)
	screen, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	bed.Must(t, err)

	file, out := newFile(t, "file", 1<<20), newOut(t)
	_, addrs := serve(t, file)
	p := command(t, words(t, "get", addrs, "file", out))
	p.Cmd.Stderr = screen
	copies(t, p.Start(), file, out)
	bed.Must(t, screen.Close())
	// The read ends with an error when the other side has closed.
	if shown, _ := io.ReadAll(terminal); !bytes.Contains(shown, []byte("]   0%")) || !bytes.Contains(shown, []byte("left\r\x1b[K")) {
		t.Errorf("the terminal shows %q", shown)
	}
}

// hugeFile takes no room, and too long to copy for that to finish by mistake.
func hugeFile(t *testing.T) string {
	path := newFile(t, "file", 1<<20)
	bed.Must(t, os.Truncate(path, 64<<30))
	return path
}

func TestInterruptionsAndATruncatedSource(t *testing.T) {
	file, out := hugeFile(t), newOut(t)
	server, addrs := serve(t, file)
	p := get(t, addrs, "file", out)
	reaches(t, out, 1)
	p.Signal(syscall.SIGSTOP)
	get(t, addrs, "file", out).Fails(1, "another rdmacp")
	p.Signal(syscall.SIGINT)
	p.Signal(syscall.SIGCONT)
	p.Fails(1, "interrupted", "the same command continues")
	leaves(t, out, filepath.Base(partOf(out)), filepath.Base(partOf(out))+".version")

	p = get(t, addrs, "file", out)
	p.Await(&p.Err, "resuming after")
	bed.Must(t, os.Truncate(file, 5000))
	p.Fails(1, "changed or truncated")
	leaves(t, out)
	copies(t, get(t, addrs, "file", out), file, out)
	stop(server)
}
