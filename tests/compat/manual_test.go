//go:build linux && compat

package compat

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
	"github.com/rdmareactor/rdmareactor/tests/internal/release"
)

var wholeProgram = regexp.MustCompile("(?s)```go\n(package main\n.*?)```")

// TestManual wants each whole program of the release's README and manual to build against
// the working tree, and to print there what it prints on the release.
func TestManual(t *testing.T) {
	begin(t)
	programs := releasedPrograms(t)
	old, current := buildSources(t, oldTree, programs), buildSources(t, newTree, programs)

	// The page on TLS has its reader make a certificate like this.
	dir := t.TempDir()
	goroot, err := newTree.Run(t.Context(), "go", "env", "GOROOT")
	bed.Must(t, err)
	generator := filepath.Join(strings.TrimSpace(string(goroot)), "src/crypto/tls/generate_cert.go")
	_, err = release.Tree(dir).Run(t.Context(), "go", "run", generator, "-host", "127.0.0.1")
	bed.Must(t, err)

	for name := range programs {
		t.Run(name, func(t *testing.T) {
			output := func(folder string) string {
				p := process.New(t, filepath.Join(folder, name))
				p.Cmd.Dir = dir
				return p.Start().Succeeds()
			}
			got, want := output(current), output(old)
			if got != want || got == "" {
				t.Errorf("it prints %q, and %q on the release", got, want)
			}
		})
	}
}

// releasedPrograms maps a name, such as migrating-2, to a program's source.
func releasedPrograms(t *testing.T) map[string][]byte {
	tree := os.DirFS(string(oldTree))
	pages, err := fs.Glob(tree, "docs/*.md")
	bed.Must(t, err)
	programs := map[string][]byte{}
	for _, page := range append(pages, "README.md") {
		text, err := fs.ReadFile(tree, page)
		bed.Must(t, err)
		for i, match := range wholeProgram.FindAllSubmatch(text, -1) {
			programs[fmt.Sprint(strings.TrimSuffix(path.Base(page), ".md"), "-", i+1)] = match[1]
		}
	}
	if programs["README-1"] == nil {
		t.Fatal("the release's README has no program")
	}
	return programs
}

// buildSources builds the programs as if they were in the tree, and writes nothing there.
func buildSources(t *testing.T, tree release.Tree, programs map[string][]byte) string {
	dir := t.TempDir()
	overlayFile := filepath.Join(dir, "overlay.json")
	files, args := map[string]string{}, []string{"-overlay", overlayFile}
	for name, source := range programs {
		file := filepath.Join(dir, name+".go")
		bed.Must(t, os.WriteFile(file, source, 0o600))
		files[filepath.Join(string(tree), "manual", name, "main.go")] = file
		args = append(args, "./manual/"+name)
	}
	overlay, err := json.Marshal(map[string]map[string]string{"Replace": files})
	bed.Must(t, err)
	bed.Must(t, os.WriteFile(overlayFile, overlay, 0o600))
	return build(t, tree, args...)
}
