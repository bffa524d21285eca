//go:build linux

package programs

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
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

func TestManualProgramsPrintWhatItSays(t *testing.T) {
	for page, outputs := range map[string][]string{"README.md": {"hello\n"}, "docs/migrating.md": {"hello\n", "SERVING\n"}} {
		blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(read(t, filepath.Join(root, page)), -1)
		if len(blocks) != len(outputs) {
			t.Fatalf("%s has %d Go blocks, and this test knows %d", page, len(blocks), len(outputs))
		}
		for i, block := range blocks {
			program := filepath.Join(t.TempDir(), "main.go")
			if err := os.WriteFile(program, []byte(block[1]), 0o600); err != nil {
				t.Fatal(err)
			}
			cmd := exec.CommandContext(t.Context(), "go", "run", program)
			var problems strings.Builder
			cmd.Stderr = &problems
			if output, err := cmd.Output(); err != nil || string(output) != outputs[i] {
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
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s: %v", page, err)
			} else if m[2] != "" && !strings.Contains(strings.ToLower(strings.ReplaceAll(read(t, target), " ", "-")), "#-"+m[2]+"\n") {
				t.Errorf("%s: %s has no section %s", page, m[1], m[2])
			}
		}
	}
}
