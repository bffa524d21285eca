package testenv

import (
	"errors"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// asideVariable tells a test that the process is its own.
const asideVariable = "RDMAREACTOR_TEST_ASIDE"

// Aside is for a top-level test that spends its time waiting. It runs the test in a process
// of its own, at once and beside all others, and so also suits one that calls CheckLeaks.
// It reports whether that has been done:
//
//	if testenv.Aside(t) {
//		return
//	}
func Aside(t *testing.T) bool {
	t.Helper()
	// The guest has no processor to spare.
	if os.Getenv(asideVariable) != "" || InGuest() {
		return false
	}
	args := []string{"-test.v", "-test.run=^" + regexp.QuoteMeta(t.Name()) + "$"}
	flag.Visit(func(f *flag.Flag) {
		if !strings.HasPrefix(f.Name, "test.") || f.Name == "test.timeout" || f.Name == "test.skip" {
			args = append(args, "-"+f.Name+"="+f.Value.String())
		}
	})
	// A pipe would need a goroutine, whose end could disturb another test's count of leaks.
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	if err != nil {
		t.Fatal(err)
	}
	defer log.Close()
	cmd := exec.Command(os.Args[0], args...)
	cmd.Env = append(os.Environ(), asideVariable+"=1")
	cmd.Stdout, cmd.Stderr = log, log
	err = cmd.Start()
	if err != nil {
		t.Fatal(err)
	}
	t.Parallel()
	err = cmd.Wait()
	output, readErr := os.ReadFile(log.Name())
	t.Logf("in its own process:\n%s", output)
	switch {
	case err != nil || readErr != nil:
		t.Fatal(errors.Join(err, readErr))
	case strings.Contains(string(output), "--- SKIP: "+t.Name()+" "):
		t.SkipNow()
	case !strings.Contains(string(output), "--- PASS: "+t.Name()+" "):
		t.Fatal("the test did not run")
	}
	return true
}
