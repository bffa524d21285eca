//go:build linux && compat

package compat

import (
	"path/filepath"
	"strings"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/tests/internal/release"
)

func init() { historyRequired = true }

func TestAPI(t *testing.T) {
	old, current := trees(t)
	run := func(tree release.Tree, name string, args ...string) string {
		t.Helper()
		output, err := tree.Run(t.Context(), name, args...)
		bed.Must(t, err)
		return strings.TrimSpace(string(output))
	}
	// A go.mod of its own keeps apidiff out of the library's requirements.
	apidiff := run(current, "go", "tool", "-modfile=tests/compat/apidiff.mod", "-n", "apidiff")

	packages := 0
	for path := range strings.FieldsSeq(run(old, "go", "list", "-f", `{{if ne .Name "main"}}{{.ImportPath}}{{end}}`, "./...")) {
		if strings.Contains(path, "/internal/") || strings.Contains(path, "/tests/") {
			continue
		}
		packages++
		exported := filepath.Join(t.TempDir(), "api")
		run(old, apidiff, "-w", exported, path)
		if breaks := run(current, apidiff, "-incompatible", exported, path); breaks != "" {
			t.Errorf("%s breaks programs written against the release:\n%s", path, breaks)
		}
	}
	if packages == 0 {
		t.Fatal("the release has no public package")
	}
}
