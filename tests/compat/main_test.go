//go:build linux && compat

package compat

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/tests/internal/release"
)

const peerDir = "tests/compat/peer"

var (
	oldTree, newTree release.Tree
	announced        changelog
)

func TestMain(m *testing.M) {
	scratch, err := os.MkdirTemp("", "compat")
	if err == nil {
		defer os.RemoveAll(scratch)
		err = prepare(context.Background(), scratch)
	}
	if err != nil {
		panic(fmt.Errorf("cannot compare with the release: %w", err))
	}
	m.Run()
}

func prepare(ctx context.Context, scratch string) (err error) {
	newTree, err = release.Current(ctx)
	if err != nil {
		return err
	}
	oldTree, err = newTree.Extract(ctx, scratch, peerDir)
	if err != nil {
		return err
	}
	text, err := os.ReadFile(filepath.Join(string(newTree), "CHANGELOG.md"))
	announced = parseChangelog(string(text))
	return err
}

// begin lets a test run beside the others. It lists the working tree's folders, which
// makes go test drop its cached result when a file changes.
func begin(t *testing.T) {
	t.Helper()
	t.Parallel()
	bed.Must(t, filepath.WalkDir(string(newTree), func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && entry.Name() == ".git" {
			return fs.SkipDir
		}
		return err
	}))
}

// build runs go build with the arguments, and returns the folder of the programs.
func build(t *testing.T, tree release.Tree, args ...string) string {
	t.Helper()
	dir := t.TempDir()
	_, err := tree.Run(t.Context(), "go", append([]string{"build", "-ldflags=-s -w", "-o", dir}, args...)...)
	bed.Must(t, err)
	return dir
}
