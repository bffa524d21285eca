//go:build linux

package programs

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
)

const root = "../.."

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return strings.ReplaceAll(string(text), "\r\n", "\n")
}

// goRun has Go find the source at a path that never changes, so that the build cache keeps the program.
func goRun(t *testing.T, source string) *exec.Cmd {
	dir := t.TempDir()
	file, overlay := filepath.Join(dir, "main.go"), filepath.Join(dir, "overlay.json")
	bed.Must(t, os.WriteFile(file, []byte(source), 0o600))
	bed.Must(t, os.WriteFile(overlay, fmt.Appendf(nil, `{"Replace": {"manual/main.go": %q}}`, file), 0o600))
	return exec.CommandContext(t.Context(), "go", "run", "-overlay", overlay, "./manual")
}

func TestManualProgramsPrintWhatItSays(t *testing.T) {
	t.Parallel()
	for page, outputs := range map[string][]string{"README.md": {"hello\n"}, "docs/migrating.md": {"hello\n", "SERVING\n", "SERVING\nSERVING\nSERVING\n"}} {
		blocks := regexp.MustCompile("(?s)```go\n(package main.*?)```").FindAllStringSubmatch(read(t, filepath.Join(root, page)), -1)
		if len(blocks) != len(outputs) {
			t.Fatalf("%s has %d Go blocks, and this test knows %d", page, len(blocks), len(outputs))
		}
		for i, block := range blocks {
			cmd := goRun(t, block[1])
			var problems strings.Builder
			cmd.Stderr = &problems
			output, err := cmd.Output()
			if err != nil || string(output) != outputs[i] {
				t.Errorf("%s: got %q, %v:\n%s", page, output, err, &problems)
			}
		}
	}
}

func TestManualLinksLeadSomewhere(t *testing.T) {
	pages, err := filepath.Glob(root + "/docs/*.md")
	if err != nil || len(pages) == 0 {
		t.Fatalf("found no pages: %v", err)
	}
	readme := read(t, root+"/README.md")
	for _, page := range pages {
		if !strings.Contains(readme, "(docs/"+filepath.Base(page)+")") {
			t.Errorf("the README does not list %s", page)
		}
	}
	link := regexp.MustCompile(`\]\(([\w./-]+)(?:#([\w-]+))?\)`)
	for _, page := range append(pages, root+"/README.md") {
		for _, m := range link.FindAllStringSubmatch(read(t, page), -1) {
			target := filepath.Join(filepath.Dir(page), m[1])
			_, err := os.Stat(target)
			if err != nil {
				t.Errorf("%s: %v", page, err)
			} else if m[2] != "" && !strings.Contains(strings.ToLower(strings.ReplaceAll(read(t, target), " ", "-")), "#-"+m[2]+"\n") {
				t.Errorf("%s: %s has no section %s", page, m[1], m[2])
			}
		}
	}
}
