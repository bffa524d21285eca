//go:build linux && compat

package compat

import (
	"regexp"
	"slices"
	"strings"
	"testing"
)

// changelog is the entries of CHANGELOG.md: its paragraphs, list items and table rows.
type changelog []string

var entryStart = regexp.MustCompile(`\n\s*\n|\n *(?:[-*|]|\d+\.) `)

func parseChangelog(text string) (entries changelog) {
	for _, entry := range entryStart.Split(text, -1) {
		entries = append(entries, strings.Join(strings.Fields(entry), " "))
	}
	return entries
}

func quoted(name string) string { return "`" + name + "`" }

// names reports whether an entry has the name in backquotes.
func (c changelog) names(name string) bool {
	return slices.ContainsFunc(c, func(entry string) bool { return strings.Contains(entry, quoted(name)) })
}

// namesIdentifier takes pkg.Name or pkg.Type.Member. To name a type is to name its members.
func (c changelog) namesIdentifier(name string) bool {
	parts := strings.Split(name, ".")
	return c.names(name) || len(parts) > 2 && c.names(parts[0]+"."+parts[1])
}

// namesFlag wants one entry to name both the flag and its program, or "every program".
func (c changelog) namesFlag(program, flag string) bool {
	hasProgram := regexp.MustCompile("`(\\w+/)?" + program + "[` ]|(?i:every program)")
	hasFlag := regexp.MustCompile("`([^`]* )?-?-" + regexp.QuoteMeta(strings.TrimLeft(flag, "-")) + "[` =]")
	return slices.ContainsFunc(c, func(entry string) bool { return hasProgram.MatchString(entry) && hasFlag.MatchString(entry) })
}

func (c changelog) namesWireFormat(pkg string) bool {
	return slices.ContainsFunc(c, func(entry string) bool {
		return strings.Contains(strings.ToLower(entry), "wire format of "+quoted(pkg))
	})
}

func TestAChangelogExcusesOnlyWhatItNames(t *testing.T) {
	c := parseChangelog("# Changelog\r\n\r\nThe wire format of\r\n`conn/rpc` is new, and so is `conn/stream`.\n\n" +
		"- `verbs.Device` and `conn.Config.Window` are gone, as is conn.Dial.\n" +
		"- `echo server` has lost `-size`.\n- `kv` is quicker.\n- Every program has `-provider any` by default.\n")
	for name, want := range map[string]bool{
		"verbs.Device": true, "verbs.Device.Close": true, "conn.Config.Window": true,
		"verbs.Dev": false, "conn.Config": false, "conn.Config.Raw": false, "conn.Dial": false,
	} {
		if c.namesIdentifier(name) != want {
			t.Errorf("%s is named: %v", name, !want)
		}
	}
	for flag, want := range map[[2]string]bool{
		{"echo", "-size"}: true, {"kv", "-provider"}: true, {"kv", "-size"}: false, {"echo", "-s"}: false,
	} {
		if c.namesFlag(flag[0], flag[1]) != want {
			t.Errorf("%v is named: %v", flag, !want)
		}
	}
	for pkg, want := range map[string]bool{"conn/rpc": true, "conn/stream": false, "conn": false} {
		if c.namesWireFormat(pkg) != want {
			t.Errorf("the wire format of %s is named: %v", pkg, !want)
		}
	}
}
