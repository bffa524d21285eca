//go:build linux

package compat

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/tests/internal/release"
)

const peerDir = "tests/compat/peer"

var (
	scratch         string
	historyRequired bool
)

func TestMain(m *testing.M) {
	var err error
	if scratch, err = os.MkdirTemp("", "compat"); err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(scratch)
	m.Run()
}

var extract = sync.OnceValues(func() (trees [2]release.Tree, err error) {
	current, err := release.Current(context.Background())
	if err != nil {
		return trees, err
	}
	old, err := current.Extract(context.Background(), filepath.Join(scratch, "release"), peerDir)
	if err != nil {
		return trees, err
	}
	// Listing the folders makes go test drop its cached result when a file changes.
	return [2]release.Tree{old, current}, filepath.WalkDir(string(current), func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && entry.Name() == ".git" {
			return fs.SkipDir
		}
		return err
	})
})

func trees(t *testing.T) (old, current release.Tree) {
	t.Helper()
	both, err := extract()
	if errors.Is(err, release.ErrNoHistory) && !historyRequired {
		t.Skip(err)
	}
	bed.Must(t, err)
	return both[0], both[1]
}

// build returns the folder of the programs that pattern names.
func build(t *testing.T, tree release.Tree, pattern string) string {
	t.Helper()
	dir := t.TempDir()
	// The release is in a new folder each time, and -trimpath lets the build cache serve it.
	trim := fmt.Sprint("-trimpath=", strings.HasPrefix(string(tree), scratch))
	_, err := tree.Run(t.Context(), "go", "build", trim, "-ldflags=-s -w", "-o", dir, pattern)
	bed.Must(t, err)
	return dir
}
