//go:build linux && compat

package compat

import (
	"fmt"
	"io/fs"
	"os"
	"path"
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

// TestFlags wants each of the release's programs to have kept its place, its commands and
// its flags, with their types and defaults, unless the changelog names the change.
func TestFlags(t *testing.T) {
	begin(t)
	old, current := build(t, oldTree, "./examples/...", "./cmd/..."), build(t, newTree, "./examples/...", "./cmd/...")
	mains, err := fs.Glob(os.DirFS(string(oldTree)), "*/*/main.go")
	bed.Must(t, err)
	mains = slices.DeleteFunc(mains, func(file string) bool { return strings.HasPrefix(file, "tests/") })
	if len(mains) == 0 {
		t.Fatal("the release has no program")
	}
	for _, file := range mains {
		dir := path.Dir(file)
		name := path.Base(dir)
		t.Run(name, func(t *testing.T) {
			if !newTreeHas(dir) && !announced.names(dir) {
				t.Errorf("the program has moved or is gone; keep it, or name `%s` in CHANGELOG.md", dir)
			}
			if newTreeHas("cmd/"+name) || newTreeHas("examples/"+name) {
				compareProgram(t, name, old, current)
			}
		})
	}
}

func compareProgram(t *testing.T, name, old, current string) {
	oldHelp, newHelp := help(t, old, name, "-h"), help(t, current, name, "-h")
	// A program that has commands may have no flags without one.
	if len(parseFlags(oldHelp)) > 0 || len(commands(name, oldHelp)) == 0 {
		compareFlags(t, name, parseFlags(oldHelp), parseFlags(newHelp))
	}
	for _, command := range commands(name, oldHelp) {
		if slices.Contains(commands(name, newHelp), command) {
			t.Run(command, func(t *testing.T) {
				compareFlags(t, name, parseFlags(help(t, old, name, command, "-h")), parseFlags(help(t, current, name, command, "-h")))
			})
		} else if !announced.names(name + " " + command) {
			t.Errorf("a command is gone; keep it, or name `%s %s` in CHANGELOG.md", name, command)
		}
	}
}

func commands(program, help string) (names []string) {
	for _, match := range regexp.MustCompile(`(?m)^  `+program+` ([a-z]+) `).FindAllStringSubmatch(help, -1) {
		names = append(names, match[1])
	}
	return slices.Compact(names)
}

func compareFlags(t *testing.T, program string, old, current map[string]flagHelp) {
	if len(old) == 0 {
		t.Fatal("the release's help lists no flag")
	}
	for name, want := range old {
		got, kept := current[name]
		if got.valueType == "" || want.valueType == "" {
			got.valueType = want.valueType
		}
		// Of pflag's "-v, --verbose", the changelog names the long form.
		flag := name[strings.LastIndex(name, " ")+1:]
		if kept && got == want || announced.namesFlag(program, flag) {
			continue
		}
		change := "is gone"
		if kept {
			change = fmt.Sprintf("is %+v, and was %+v", got, want)
		}
		t.Errorf("undo this, or name `%s` and `%s` in one entry of CHANGELOG.md: the flag %s", program, flag, change)
	}
}

func help(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	return process.New(t, filepath.Join(dir, program), args...).Start().Succeeds()
}

func parseFlags(help string) map[string]flagHelp {
	flags, last := map[string]flagHelp{}, ""
	for line := range strings.Lines(help) {
		match := flagLine.FindStringSubmatch(line)
		if match != nil {
			value := strings.TrimSpace(match[2])
			f := flagHelp{takesValue: value != ""}
			if slices.Contains([]string{"int", "uint", "float", "string", "duration"}, value) {
				f.valueType = value
			}
			last, flags[match[1]] = match[1], f
		}
		match = defaultValue.FindStringSubmatch(line)
		if match != nil && last != "" {
			f := flags[last]
			f.defaultValue = match[1]
			flags[last] = f
		}
	}
	return flags
}
