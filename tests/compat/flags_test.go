//go:build linux && compat

package compat

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

var (
	// flagLine matches the first line of a flag in the help of flag and pflag.
	flagLine     = regexp.MustCompile(`(?m)^ +(-\w, --[\w-]+|--?[\w-]+)( \S+)?(?:$|\t|  )`)
	defaultValue = regexp.MustCompile(`\(default ([^)]*)\)`)
)

type flagHelp struct {
	takesValue bool
	// valueType is set where the help names a type and not a placeholder.
	valueType, defaultValue string
}

// TestFlags wants each command of the release's examples to have kept its flags,
// with their types and defaults.
func TestFlags(t *testing.T) {
	oldTree, newTree := trees(t)
	old, current := build(t, oldTree, "./examples/..."), build(t, newTree, "./examples/...")
	examples, err := os.ReadDir(filepath.Join(string(oldTree), "examples"))
	bed.Must(t, err)
	for _, example := range examples {
		name := example.Name()
		if name == "internal" {
			continue
		}
		forms := [][]string{{"-h"}}
		commandLine := regexp.MustCompile(`(?m)^  ` + name + ` ([a-z]+) `)
		for _, command := range commandLine.FindAllStringSubmatch(help(t, old, name, "-h"), -1) {
			forms = append(forms, []string{command[1], "-h"})
		}
		for _, args := range forms {
			t.Run(name+" "+strings.Join(args, " "), func(t *testing.T) {
				compareFlags(t, parseFlags(help(t, old, name, args...)), parseFlags(help(t, current, name, args...)))
			})
		}
	}
}

func compareFlags(t *testing.T, old, current map[string]flagHelp) {
	if len(old) == 0 {
		t.Fatal("the release's help lists no flag")
	}
	for name, want := range old {
		got, ok := current[name]
		if got.valueType == "" || want.valueType == "" {
			got.valueType = want.valueType
		}
		if !ok {
			t.Errorf("%s is gone", name)
		} else if got != want {
			t.Errorf("%s is %+v, and was %+v", name, got, want)
		}
	}
}

func help(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	return process.New(t, filepath.Join(dir, program), args...).Start().Succeeds()
}

func parseFlags(help string) map[string]flagHelp {
	flags, last := map[string]flagHelp{}, ""
	for line := range strings.Lines(help) {
		if match := flagLine.FindStringSubmatch(line); match != nil {
			value := strings.TrimSpace(match[2])
			f := flagHelp{takesValue: value != ""}
			if slices.Contains([]string{"int", "uint", "float", "string", "duration"}, value) {
				f.valueType = value
			}
			last, flags[match[1]] = match[1], f
		}
		if match := defaultValue.FindStringSubmatch(line); match != nil && last != "" {
			f := flags[last]
			f.defaultValue = match[1]
			flags[last] = f
		}
	}
	return flags
}
