//go:build linux && !rdmavm

package programs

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

func TestRdmacpMistakes(t *testing.T) {
	file, out := newFile(t, "file", 10), newOut(t)
	bed.Must(t, os.WriteFile(filepath.Join(filepath.Dir(file), "secret"), nil, 0o600))
	server, addrs := rdmacpServe(t, file)
	rdmacpGet(t, addrs, "secret", out).Fails(1, `no file "secret"`)
	rdmacpGet(t, addrs, "..", out).Fails(1, `no file ".."`)
	rdmacpGet(t, addrs, file, out).Fails(2, "base names")
	rdmacpGet(t, addrs, "file").Fails(2, "OUT")
	rdmacpGet(t, "nowhere", "file", out).Fails(1, "HOST:PORT")
	rdmacpGet(t, addrs, "-timeout", "10", "file", out).Fails(2, "10s")
	rdmacpGet(t, "[fe80::1]:7475", "file", out).Fails(2, "%eth0")
	rdmacpGet(t, addrs, "file", filepath.Join(out, "below")).Fails(1, "no such file or directory")
	bed.Must(t, os.Remove(file))
	rdmacpGet(t, addrs, "file", out).Fails(1, `no file "file"`)
	stop(server)
	rdmacpGet(t, addrs, "-timeout", "300ms", "file", out).Fails(1, strings.Split(addrs, ",")...)
	leaves(t, out)

	serves := func(paths ...string) *process.Process {
		return commandOf(t, rdmacpWords(t, "serve", testenv.HostPort(0), paths...)).Start()
	}
	serves().Fails(2, "name the files")
	serves(file).Fails(1, "no such file")
	serves("/dev/null").Fails(1, "not a regular file")
	serves("-addr", ":0", t.TempDir()).Fails(2, "-no-auth")
	serves(newFile(t, "twin", 1), newFile(t, "twin", 2)).Fails(2, "same base name")
}

// A limit on a file's size stands in for a full disk here. The namespace tests fill one.
func TestRdmacpResuming(t *testing.T) {
	const size, kept = 2 << 20, 1 << 20
	for name, c := range map[string]struct {
		meanwhile func(source, part string) error
		phrase    string
		moved     int
	}{
		"unchanged":      {func(_, _ string) error { return nil }, "resuming with 1048576", size - kept},
		"source changed": {func(source, _ string) error { return os.WriteFile(source, bed.Payload(1, size), 0) }, "", size},
		"part damaged":   {func(_, part string) error { return os.WriteFile(part, make([]byte, kept), 0) }, "", size},
	} {
		t.Run(name, func(t *testing.T) {
			file, out := newFile(t, "file", size), newOut(t)
			bed.Must(t, os.WriteFile(out, []byte("old"), 0o600))
			server, addrs := rdmacpServe(t, file)
			under(t, fmt.Sprintf("ulimit -f %d; exec", kept/512), rdmacpWords(t, "get", addrs, "file", out)...).Fails(1, "file too large", "the same command continues")
			old, _ := os.ReadFile(out)
			if string(old) != "old" {
				t.Fatal("the failed copy has touched the old file")
			}
			stop(server)
			bed.Must(t, c.meanwhile(file, partOf(out)))
			_, addrs = rdmacpServe(t, file)
			p := rdmacpGet(t, addrs, "file", out)
			links := copies(t, p, file, out)
			if !isAbout(links[0]+links[1], c.moved) {
				t.Errorf("the links carried %v; want %d in all", links, c.moved)
			}
			process.Contains(t, p.Err.String(), c.phrase)
		})
	}
}

func TestRdmacpServerThatStops(t *testing.T) {
	out := newOut(t)
	server, addrs := rdmacpServe(t, hugeFile(t))
	p := rdmacpGet(t, addrs, "-timeout", "2s", "file", out)
	reaches(t, out, 1)
	stop(server)
	p.Fails(1, "the same command continues")
}

func TestRdmacpProgressBarOnATerminal(t *testing.T) {
	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	bed.Must(t, err)
	defer terminal.Close()
	bed.Must(t, unix.IoctlSetPointerInt(int(terminal.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(terminal.Fd()), unix.TIOCGPTN)
	bed.Must(t, err)
	screen, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	bed.Must(t, err)

	file, out := newFile(t, "file", 1<<20), newOut(t)
	_, addrs := rdmacpServe(t, file)
	p := commandOf(t, rdmacpWords(t, "get", addrs, "file", out))
	p.Cmd.Stderr = screen
	copies(t, p.Start(), file, out)
	bed.Must(t, screen.Close())
	// The read ends with an error when the other side has closed.
	shown, _ := io.ReadAll(terminal)
	if !bytes.Contains(shown, []byte("]   0%")) || !bytes.Contains(shown, []byte("left\r\x1b[K")) {
		t.Errorf("the terminal shows %q", shown)
	}
}

// hugeFile takes no room, and too long to hash for its copy to finish by mistake.
func hugeFile(t *testing.T) string {
	path := newFile(t, "file", 1<<20)
	bed.Must(t, os.Truncate(path, 64<<30))
	return path
}

func TestRdmacpInterruptionsAndATruncatedSource(t *testing.T) {
	file, out := hugeFile(t), newOut(t)
	server, addrs := rdmacpServe(t, file)
	p := rdmacpGet(t, addrs, "file", out)
	reaches(t, out, 1)
	p.Signal(syscall.SIGSTOP)
	rdmacpGet(t, addrs, "file", out).Fails(1, "another rdmacp")
	p.Signal(syscall.SIGINT)
	p.Signal(syscall.SIGCONT)
	p.Fails(1, "interrupted", "the same command continues")
	leaves(t, out, filepath.Base(partOf(out)))

	p = rdmacpGet(t, addrs, "file", out)
	p.Await(&p.Err, "resuming with")
	bed.Must(t, os.Truncate(file, 5000))
	p.Fails(1, "changed or truncated")
	copies(t, rdmacpGet(t, addrs, "file", out), file, out)
	stop(server)
}
