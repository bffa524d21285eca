//go:build linux && !rdmavm

package rdmacp

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
)

func sameContent(t *testing.T, source, out string) {
	t.Helper()
	if checksum(t, out) != checksum(t, source) {
		t.Errorf("%s differs from %s", out, source)
	}
}

func TestFileWhoseSizeReadsAsZero(t *testing.T) {
	command(t, words(t, "serve", "127.0.0.1:0", "/proc/version")).Start().Fails(1, "size reads as 0")
}

func TestOtherFilesAreLeftAlone(t *testing.T) {
	files := []string{newFile(t, "gear.part", 10), newFile(t, "gear.part.version", 16), newFile(t, "gear", 20), newFile(t, strings.Repeat("n", 255), 30)}
	_, addrs := serve(t, files...)
	folder := t.TempDir()
	for _, file := range files {
		get(t, addrs, filepath.Base(file), folder).Succeeds()
	}
	for _, file := range files {
		sameContent(t, file, filepath.Join(folder, filepath.Base(file)))
	}
}

func TestOutputKeepsItsModeOwnerAndLinks(t *testing.T) {
	file, target, link := newFile(t, "file", 10), newFile(t, "target", 99), newOut(t)
	bed.Must(t, os.Chmod(file, 0o644))
	bed.Must(t, os.Symlink(target, link))
	owner := os.Getuid()
	if owner == 0 {
		owner = 1234
		bed.Must(t, os.Chown(target, owner, owner))
	}
	_, addrs := serve(t, file)
	get(t, addrs, "file", link).Succeeds()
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
