package testenv

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

// examples maps a name to the function that builds it once.
var examples sync.Map

// Example returns the path of the program built from examples/name, or from name
// itself if that begins with "cmd/".
func Example(t testing.TB, name string) string {
	t.Helper()
	dir := os.Getenv("RDMAREACTOR_TEST_BIN")
	if dir != "" {
		path := filepath.Join(dir, filepath.Base(name))
		_, err := os.Stat(path)
		if err != nil {
			t.Fatalf("example %s was not built: %v", name, err)
		}
		return path
	}
	build, _ := examples.LoadOrStore(name, sync.OnceValues(func() (string, error) { return buildExample(name) }))
	output, err := build.(func() (string, error))()
	if err != nil {
		t.Fatalf("build example %s: %v\n%s", name, err, output)
	}
	return output
}

// buildExample returns the program's path, or on failure the compiler's words.
// The program stays in Go's build cache, so there is nothing to clean up.
func buildExample(name string) (string, error) {
	err := dependOnSources()
	if err != nil {
		return "", err
	}
	// "go run -exec echo" prints the path of the executable. The first run links
	// it in a temporary folder and caches it; the second names the cached copy.
	args := []string{"run", "-exec", "echo"}
	if Provider().Name() == "ibv" {
		args = append(args, "-tags", "ibverbs")
	}
	if !strings.HasPrefix(name, "cmd/") {
		name = "examples/" + name
	}
	args = append(args, "github.com/rdmareactor/rdmareactor/"+name)
	for range 2 {
		var problems strings.Builder
		cmd := exec.Command("go", args...)
		cmd.Stderr = &problems
		output, err := cmd.Output()
		if err != nil {
			return problems.String(), err
		}
		path := strings.TrimSpace(string(output))
		_, err = os.Stat(path)
		if err == nil {
			return path, nil
		}
	}
	return "", errors.New("the build cache did not keep it")
}

// dependOnSources lists the folders of the programs, which makes go test drop its cached
// result when one of their files changes.
var dependOnSources = sync.OnceValue(func() error {
	module, err := exec.Command("go", "env", "GOMOD").Output()
	root := filepath.Dir(strings.TrimSpace(string(module)))
	for _, dir := range []string{"cmd", "conn", "examples", "internal"} {
		visit := func(_ string, _ fs.DirEntry, err error) error { return err }
		err = errors.Join(err, filepath.WalkDir(filepath.Join(root, dir), visit))
	}
	return err
})
