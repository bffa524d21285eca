//go:build linux

package programs

import (
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

func rdmacpWords(t *testing.T, form, addrs string, args ...string) []string {
	t.Helper()
	return append([]string{testenv.Example(t, "cmd/rdmacp"), form, "-provider", testenv.Provider().Name(), "-addr", addrs}, args...)
}

func commandOf(t *testing.T, line []string) *process.Process {
	return process.New(t, line[0], line[1:]...)
}

// under runs a script, whose last command is given words as its arguments.
func under(t *testing.T, script string, line ...string) *process.Process {
	t.Helper()
	return commandOf(t, append([]string{"sh", "-ec", script + ` "$@"`, "sh"}, line...)).Start()
}

func rdmacpServe(t *testing.T, paths ...string) (server *process.Process, addrs string) {
	t.Helper()
	if !testenv.Addr().IsLoopback() {
		paths = append(paths, "-no-auth")
	}
	server = commandOf(t, rdmacpWords(t, "serve", testenv.HostPort(0)+", "+testenv.HostPort(0), paths...)).Start()
	return server, server.Listening()
}

func rdmacpGet(t *testing.T, addrs string, args ...string) *process.Process {
	t.Helper()
	return commandOf(t, rdmacpWords(t, "get", addrs, args...)).Start()
}

func newFile(t *testing.T, name string, size int) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	bed.Must(t, os.WriteFile(path, bed.Payload(size, size), 0o600))
	return path
}

func newOut(t *testing.T) string { return filepath.Join(t.TempDir(), "out") }

func checksum(t *testing.T, path string) string {
	t.Helper()
	file, err := os.Open(path)
	bed.Must(t, err)
	defer file.Close()
	sum := sha256.New()
	_, err = io.Copy(sum, file)
	bed.Must(t, err)
	return fmt.Sprintf("%x", sum.Sum(nil))
}

var linkLine = regexp.MustCompile(`(?m)^link \S+: (\d+) bytes, \S+ \S*B/s`)

// copies waits for an identical file with nothing beside it, and returns each link's bytes.
func copies(t *testing.T, p *process.Process, source, out string) (links []int) {
	t.Helper()
	printed, want := p.Succeeds(), checksum(t, source)
	process.Contains(t, printed, want+"  "+out+"\n")
	if checksum(t, out) != want {
		t.Fatal("the copy differs")
	}
	leaves(t, out, filepath.Base(out))
	for _, match := range linkLine.FindAllStringSubmatch(printed, -1) {
		n, _ := strconv.Atoi(match[1])
		links = append(links, n)
	}
	return links
}

// isAbout allows for the checksums that travel with a file's bytes.
func isAbout(carried, size int) bool { return carried >= size && carried < size+1000 }

func leaves(t *testing.T, out string, want ...string) {
	t.Helper()
	entries, err := os.ReadDir(filepath.Dir(out))
	bed.Must(t, err)
	var got []string
	for _, entry := range entries {
		got = append(got, entry.Name())
	}
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Fatalf("the folder has %q; want %q", got, want)
	}
}

// partOf returns the path of an unfinished copy.
func partOf(out string) string {
	sum := sha256.Sum256([]byte(filepath.Base(out)))
	return filepath.Join(filepath.Dir(out), fmt.Sprintf(".rdmacp-%x.part", sum[:16]))
}

// reaches waits until the unfinished copy has a number of bytes.
func reaches(t *testing.T, out string, size int) {
	t.Helper()
	bed.Until(t, "the copy is under way", func() bool {
		info, err := os.Stat(partOf(out))
		return err == nil && info.Size() >= int64(size)
	})
}

func TestRdmacpCopies(t *testing.T) {
	size := bed.Scale(40, 5)<<20 + 3
	files := []string{newFile(t, "empty", 0), newFile(t, "-one byte", 1), newFile(t, "large", size)}
	server, addrs := rdmacpServe(t, files...)
	for _, file := range files {
		out := newOut(t)
		p := rdmacpGet(t, addrs, "--", filepath.Base(file), out)
		links := copies(t, p, file, out)
		if file == files[2] && (links[0] == 0 || links[1] == 0 || !isAbout(links[0]+links[1], size)) {
			t.Errorf("the links carried %v of %d bytes", links, size)
		}
		if strings.Contains(p.Err.String(), "\r") {
			t.Errorf("a bar was drawn with no terminal: %q", &p.Err)
		}
	}

	// The path is followed to the file that now has it, and a folder takes the file's name.
	bed.Must(t, os.Rename(newFile(t, "new", 999), files[0]))
	folder := t.TempDir()
	copies(t, rdmacpGet(t, addrs, "empty", folder, "-timeout", "1m"), files[0], filepath.Join(folder, "empty"))
	stop(server)
}
