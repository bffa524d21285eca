//go:build linux && compat

package compat

import (
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/tests/internal/release"
)

const module = "github.com/rdmareactor/rdmareactor/"

// TestAPI wants the changelog to name whatever apidiff finds incompatible in a public package.
func TestAPI(t *testing.T) {
	begin(t)
	run := func(tree release.Tree, name string, args ...string) string {
		t.Helper()
		output, err := tree.Run(t.Context(), name, args...)
		bed.Must(t, err)
		return strings.TrimSpace(string(output))
	}
	// A go.mod of its own keeps apidiff out of the library's requirements.
	apidiff := run(newTree, "go", "tool", "-modfile=tests/compat/apidiff.mod", "-n", "apidiff")

	packages := 0
	for pkg := range strings.FieldsSeq(run(oldTree, "go", "list", "-f", `{{if ne .Name "main"}}{{.ImportPath}}{{end}}`, "./...")) {
		if strings.Contains(pkg, "/internal/") || strings.Contains(pkg, "/tests/") {
			continue
		}
		packages++
		dir := strings.TrimPrefix(pkg, module)
		if !newTreeHas(dir) {
			if !announced.names(dir) {
				t.Errorf("a package is gone; keep it, or name `%s` in CHANGELOG.md", dir)
			}
			continue
		}
		exported := filepath.Join(t.TempDir(), "api")
		run(oldTree, apidiff, "-w", exported, pkg)
		for line := range strings.Lines(run(newTree, apidiff, "-incompatible", exported, pkg)) {
			name, change := parseBreak(pkg, line)
			if !announced.namesIdentifier(name) {
				t.Errorf("undo this, or name `%s` in CHANGELOG.md: %s", name, change)
			}
		}
	}
	if packages == 0 {
		t.Fatal("the release has no public package")
	}
}

func newTreeHas(dir string) bool {
	_, err := os.Stat(filepath.Join(string(newTree), dir))
	return err == nil
}

// parseBreak turns a line of apidiff into the name that a changelog uses, and what happened to it.
func parseBreak(pkg, line string) (name, change string) {
	name, change, _ = strings.Cut(strings.TrimPrefix(strings.TrimSpace(line), "- "), ": ")
	name, _, _ = strings.Cut(name, ", method set of ")
	name = strings.NewReplacer("(*", "", ")", "").Replace(name)
	if !strings.Contains(name, "/") {
		name = pkg + "." + name
	}
	return path.Base(name), change
}

func TestBreaksGetTheNamesThatUsersWrite(t *testing.T) {
	for line, want := range map[string]string{
		"- Dial: removed": "conn.Dial",
		"- (*Conn).Send: changed from func(a.B) to func()":    "conn.Conn.Send",
		"- (*base).Close, method set of *Conn: removed":       "conn.base.Close",
		"- " + module + "verbs.Path.MTU: changed from x to y": "verbs.Path.MTU",
	} {
		got, _ := parseBreak(module+"conn", line)
		if got != want {
			t.Errorf("%s: got %s, want %s", line, got, want)
		}
	}
}
