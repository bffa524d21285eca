//go:build linux && !rdmavm

package programs

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

func sameContent(t *testing.T, source, out string) {
	t.Helper()
	if checksum(t, out) != checksum(t, source) {
		t.Errorf("%s differs from %s", out, source)
	}
}

func TestRdmacpFileWhoseSizeSaysNothing(t *testing.T) {
	for _, file := range []string{"/proc/version", "/sys/kernel/mm/transparent_hugepage/enabled"} {
		_, addrs := rdmacpServe(t, file)
		out := newOut(t)
		copies(t, rdmacpGet(t, addrs, filepath.Base(file), out), file, out)
	}
}

func TestRdmacpOutputsThatCpTakes(t *testing.T) {
	file, folder := newFile(t, "file", 5<<20), t.TempDir()
	want, err := os.ReadFile(file)
	bed.Must(t, err)
	_, addrs := rdmacpServe(t, file)
	if rdmacpGet(t, addrs, "file", "-").Succeeds() != string(want) {
		t.Error("standard output is not the file alone")
	}
	rdmacpGet(t, addrs, "file", "/dev/null").Succeeds()
	rdmacpGet(t, addrs, "file", "/dev/full").Fails(1, "no space left")
	rdmacpGet(t, addrs, "file", folder+"/new/").Succeeds()
	sameContent(t, file, folder+"/new/file")

	first := newFile(t, "first", 7)
	bed.Must(t, os.Link(first, folder+"/second"))
	rdmacpGet(t, addrs, "file", folder+"/second").Succeeds()
	sameContent(t, file, first)

	// The list of addresses is as the shell splits it. Only the checksum is fetched.
	one, two, _ := strings.Cut(addrs, ",")
	process.Contains(t, rdmacpGet(t, one+",", two, "file", first).Succeeds(), "link "+two, "total: 36 bytes")
}

func TestRdmacpFileChangedThroughAMapping(t *testing.T) {
	file, out := newFile(t, "file", 8192), newOut(t)
	f, err := os.OpenFile(file, os.O_RDWR, 0)
	bed.Must(t, err)
	defer f.Close()
	mem, err := syscall.Mmap(int(f.Fd()), 0, 8192, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED)
	bed.Must(t, err)
	defer func() { bed.Must(t, syscall.Munmap(mem)) }()
	_, addrs := rdmacpServe(t, file)
	// Only the first write to a page changes the file's times.
	for range 3 {
		mem[0]++
		copies(t, rdmacpGet(t, addrs, "file", out), file, out)
	}
}

func TestRdmacpSparseFile(t *testing.T) {
	file, out := filepath.Join(t.TempDir(), "file"), newOut(t)
	writeSparse(t, file)
	_, addrs := rdmacpServe(t, file)
	copies(t, rdmacpGet(t, addrs, "file", out), file, out)
	if blocksOf(t, out) > 2*blocksOf(t, file) {
		t.Errorf("the copy takes %d blocks", blocksOf(t, out))
	}
	bed.Must(t, os.WriteFile(out, []byte(rdmacpGet(t, addrs, "file", "-").Succeeds()), 0))
	sameContent(t, file, out)
}

func TestRdmacpOtherFilesAreLeftAlone(t *testing.T) {
	files := []string{newFile(t, "gear.part", 10), newFile(t, "gear.part.version", 16), newFile(t, "gear", 20), newFile(t, strings.Repeat("n", 255), 30)}
	_, addrs := rdmacpServe(t, files...)
	folder := t.TempDir()
	for _, file := range files {
		rdmacpGet(t, addrs, filepath.Base(file), folder).Succeeds()
	}
	for _, file := range files {
		sameContent(t, file, filepath.Join(folder, filepath.Base(file)))
	}
}

func TestRdmacpOutputKeepsItsModeOwnerAndLinks(t *testing.T) {
	file, target, link := newFile(t, "file", 10), newFile(t, "target", 99), newOut(t)
	bed.Must(t, os.Chmod(file, 0o644))
	bed.Must(t, os.Symlink(target, link))
	owner := os.Getuid()
	if owner == 0 {
		owner = 1234
		bed.Must(t, os.Chown(target, owner, owner))
	}
	_, addrs := rdmacpServe(t, file)
	rdmacpGet(t, addrs, "file", link).Succeeds()
	sameContent(t, file, target)
	_, err := os.Readlink(link)
	bed.Must(t, err)
	info, err := os.Stat(target)
	bed.Must(t, err)
	uid := int(info.Sys().(*syscall.Stat_t).Uid)
	if info.Mode() != 0o600 || uid != owner {
		t.Errorf("the file has mode %v and owner %d", info.Mode(), uid)
	}
}
