//go:build linux

package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/rdmareactor/rdmareactor/tests/internal/release"
)

// The header rows by which the tables are found in the page.
const (
	peersHeader   = "| Row | What it compares | Ours | Peer | Ratio | Target |\n|---|---|---|---|---|---|\n"
	releaseHeader = "| Row | Ours | Release | Ratio | Target |\n|---|---|---|---|---|\n"
)

// figures is docs/performance.json: the latest result of each row.
type figures struct {
	Peers   map[string]result `json:"peers"`
	Release map[string]result `json:"release"`
}

// publish merges the output of -json into the kept figures, and writes the tables and the
// chart from those.
func publish(ctx context.Context, file string) error {
	tree, err := release.Current(ctx)
	if err != nil {
		return fmt.Errorf("run this from a checkout: %w", err)
	}
	base := filepath.Join(string(tree), "docs", "performance")
	kept, run := figures{map[string]result{}, map[string]result{}}, map[string]result{}
	old, err := os.ReadFile(base + ".md")
	if err := errors.Join(err, readJSON(base+".json", &kept), readJSON(file, &run)); err != nil {
		return err
	}
	for name, got := range run {
		switch {
		case got.Ratio <= 0 || got.PeerName == "":
			return fmt.Errorf("%s is not the output of -json: %q has no ratio or no peer", file, name)
		case got.Release:
			kept.Release[name] = got
		default:
			kept.Peers[name] = got
		}
	}
	page, err := kept.fill(string(old))
	if err != nil {
		return err
	}
	encoded, err := json.Marshal(kept)
	if err != nil {
		return err
	}
	// One row to a line keeps the file's history readable.
	lines := strings.NewReplacer(`},"`, "},\n\"", `":{"unit`, `":{"unit`, `":{"`, "\":{\n\"").Replace(string(encoded)) + "\n"
	const mode = 0o644
	return errors.Join(os.WriteFile(base+".json", []byte(lines), mode), os.WriteFile(base+".md", []byte(page), mode),
		os.WriteFile(base+".svg", []byte(chart(kept.Peers)), mode))
}

func readJSON[T any](file string, into *T) error {
	encoded, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(encoded, into); err != nil {
		return fmt.Errorf("%s: %w", file, err)
	}
	return nil
}

// fill rewrites both tables of the page. What a row compares is the page's own text.
func (f figures) fill(page string) (string, error) {
	page, err := fillTable(page, peersHeader, f.Peers, func(name string, got result, old string) string {
		_, rest, _ := strings.Cut(old, "| `"+name+"` | ")
		about, _, _ := strings.Cut(rest, " | ")
		return cmp.Or(about, "Against "+got.PeerName) + " | "
	})
	if err != nil {
		return "", err
	}
	return fillTable(page, releaseHeader, f.Release, func(string, result, string) string { return "" })
}

func fillTable(page, header string, results map[string]result, about func(name string, got result, old string) string) (string, error) {
	before, rest, found := strings.Cut(page, header)
	if !found {
		return "", fmt.Errorf("the page has no table that begins %q", header)
	}
	old, after, _ := strings.Cut("\n"+rest, "\n\n")
	var table strings.Builder
	for _, name := range inOrder(results) {
		got := results[name]
		ratio := fmt.Sprintf("%.2f", got.Ratio)
		if !got.Met {
			ratio = "**" + ratio + "**"
		}
		fmt.Fprintf(&table, "| `%s` | %s%s | %s | %s | %s |\n", name, about(name, got, old),
			quantity(got.Ours, got.OursSpread, got.Unit), quantity(got.Peer, got.PeerSpread, got.Unit), ratio, got.bound())
	}
	return before + header + table.String() + "\n" + after, nil
}

// inOrder sorts the names of results as the rows are.
func inOrder(results map[string]result) []string {
	place := func(name string) int { return slices.IndexFunc(rows, func(r row) bool { return r.name == name }) }
	return slices.SortedFunc(maps.Keys(results), func(a, b string) int { return cmp.Or(place(a)-place(b), strings.Compare(a, b)) })
}

func quantity(median float64, spread [2]float64, unit string) string {
	scale, suffix := 1.0, "/s"
	switch {
	case unit == microseconds:
		suffix = " µs"
	case unit == "bytes/s":
		scale, suffix = 1e9, " GB/s"
	case median >= 1e6:
		scale, suffix = 1e6, " million/s"
	}
	return fmt.Sprintf("%s%s (%s–%s)", rounded(median/scale), suffix, rounded(spread[0]/scale), rounded(spread[1]/scale))
}

// rounded writes three significant digits, with commas between the thousands.
func rounded(x float64) string {
	x, _ = strconv.ParseFloat(strconv.FormatFloat(x, 'e', 2, 64), 64)
	if x < 100 {
		return strconv.FormatFloat(x, 'f', 2-int(math.Floor(math.Log10(max(x, 0.001)))), 64)
	}
	digits := strconv.Itoa(int(x))
	for at := len(digits) - 3; at > 0; at -= 3 {
		digits = digits[:at] + "," + digits[at:]
	}
	return digits
}
