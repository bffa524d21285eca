//go:build linux

package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/rdmareactor/rdmareactor/tests/internal/release"
)

// table is one of those in docs/performance.md. It is found by its header.
type table struct {
	columns []string
	rows    []row
	cells   func(name string, got result, old string) []string
}

var tables = []table{
	{[]string{"Near or far", "Ours", "Stock", "Ratio", "CPU µs, ours", "CPU µs, stock"}, programRows(), comparedCells},
	{[]string{"On a link", "Ours", "Stock", "Ratio", "CPU µs, ours", "CPU µs, stock"}, linkRows(), comparedCells},
	{[]string{"Row", "What it compares", "Ours", "Peer", "Ratio", "CPU µs, ours", "CPU µs, peer", "Target"}, slices.Concat(transportRows, regionRows, folderRows), describedCells},
	{[]string{"Count", "Instructions"}, countRows(), countedCells},
}

func comparedCells(_ string, got result, _ string) []string {
	ratio := got.ratio()
	if !got.Met {
		ratio = "**" + ratio + "**"
	}
	return []string{
		quantity(got.Ours, got.OursSpread, got.Unit), quantity(got.Peer, got.PeerSpread, got.Unit),
		ratio, rounded(got.OursCPU), rounded(got.PeerCPU),
	}
}

// describedCells keeps the page's own words on what a row compares.
func describedCells(name string, got result, old string) []string {
	_, rest, _ := strings.Cut(old, "| `"+name+"` | ")
	about, _, _ := strings.Cut(rest, " | ")
	return slices.Concat([]string{cmp.Or(about, "Against "+got.PeerName)}, comparedCells(name, got, old), []string{got.bound()})
}

func countedCells(_ string, got result, _ string) []string {
	return []string{quantity(got.Ours, got.OursSpread, got.Unit)}
}

func (t table) header() string {
	return "| " + strings.Join(t.columns, " | ") + " |\n" + strings.Repeat("|---", len(t.columns)) + "|\n"
}

// fill rewrites the page's tables, with a line for every row.
func fill(page string, results map[string]result) (string, error) {
	for _, t := range tables {
		before, rest, found := strings.Cut(page, t.header())
		if !found {
			return "", fmt.Errorf("the page has no table that begins %q", t.header())
		}
		old, after, _ := strings.Cut("\n"+rest, "\n\n")
		var lines strings.Builder
		for _, r := range t.rows {
			got, measured := results[r.name]
			if !measured {
				got = result{Unit: r.unit, Target: r.target, PeerName: r.peerName, Met: true}
			}
			fmt.Fprintf(&lines, "| `%s` | %s |\n", r.name, strings.Join(t.cells(r.name, got, old), " | "))
		}
		page = before + t.header() + lines.String() + "\n" + after
	}
	return page, nil
}

// publish puts a row's figures in docs/performance.json, and writes the tables and the
// chart from that.
func publish(ctx context.Context, name string, got result) error {
	tree, err := release.Current(ctx)
	if err != nil {
		return fmt.Errorf("run this from a checkout: %w", err)
	}
	base := filepath.Join(string(tree), "docs", "performance")
	kept, page, err := readPublished(base)
	if err != nil {
		return err
	}
	kept[name] = got
	page, err = fill(page, kept)
	if err != nil {
		return err
	}
	encoded, err := json.Marshal(kept)
	if err != nil {
		return err
	}
	// One row to a line keeps the file's history readable.
	lines := strings.ReplaceAll(string(encoded), `},"`, "},\n\"") + "\n"
	const mode = 0o644
	return errors.Join(os.WriteFile(base+".json", []byte(lines), mode), os.WriteFile(base+".md", []byte(page), mode),
		os.WriteFile(base+".svg", []byte(chart(kept)), mode))
}

func readPublished(base string) (kept map[string]result, page string, err error) {
	text, pageErr := os.ReadFile(base + ".md")
	encoded, figuresErr := os.ReadFile(base + ".json")
	err = errors.Join(pageErr, figuresErr)
	if err == nil {
		err = json.Unmarshal(encoded, &kept)
	}
	return kept, string(text), err
}
