//go:build linux

package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// table is one that -publish writes into a page, where it is found by its header.
type table struct {
	columns []string
	// lines returns the cells of each line. It is given the lines that the page has now.
	lines func(results map[string]result, old string) [][]string
}

var (
	headlineTable  = table{[]string{"Program", "Against", "Near", "Far"}, headlineLines}
	programTable   = table{[]string{"Row", "Program", "Stock, far", "Near", "Far", "2ms", "20ms", "200mbit", "CPU, near", "CPU, far"}, programLines}
	primitiveTable = table{[]string{"Row", "What it compares", "Ours", "Peer", "Ratio", "Target", "CPU"}, primitiveLines}
)

// headlines are the shapes that the README shows. All of them are rates.
var headlines = []struct{ shape, program, against string }{
	{"native-clients", "gRPC, small calls from 64 clients", "grpc-go"},
	{"native-64k", "gRPC, calls of 64 KiB", "grpc-go"},
	{"net-256", "Request and reply on 256 connections", "Package `net`"},
	{"net-1", "The same on one connection", "Package `net`"},
	{"http-small", "`net/http`, small replies", "Package `net`"},
	{"http-download", "`net/http`, large downloads", "Package `net`"},
	{"http-connect", "`net/http`, a new connection for each request", "Package `net`"},
}

func headlineLines(results map[string]result, _ string) (lines [][]string) {
	for _, h := range headlines {
		near, far := results[h.shape+"-near"], results[h.shape+"-far"]
		lines = append(lines, []string{h.program, h.against, quotient(near.Ratio, 1), quotient(far.Ratio, 1)})
	}
	return lines
}

func programLines(results map[string]result, old string) (lines [][]string) {
	for _, s := range shapes {
		near, far := results[s.name+"-near"], results[s.name+"-far"]
		cells := append(described(s.name, old), figure(far.Peer, s.unit), near.markedRatio(), far.markedRatio())
		for _, l := range links {
			cells = append(cells, results[s.name+"-"+l.name].markedRatio())
		}
		lines = append(lines, append(cells, quotient(near.OursCPU, near.PeerCPU), quotient(far.OursCPU, far.PeerCPU)))
	}
	return lines
}

func primitiveLines(results map[string]result, old string) (lines [][]string) {
	for _, r := range slices.Concat(transportRows, regionRows, folderRows, countRows()) {
		got := results[r.name]
		target := result{Unit: r.unit, Target: r.target}.bound()
		lines = append(lines, append(described(r.name, old),
			figure(got.Ours, r.unit), figure(got.Peer, r.unit), got.markedRatio(), target, quotient(got.OursCPU, got.PeerCPU)))
	}
	return lines
}

// described returns the first two cells of a line: its name, and the page's own words on it.
func described(name, old string) []string {
	name = "`" + name + "`"
	_, rest, _ := strings.Cut(old, "\n| "+name+" | ")
	about, _, _ := strings.Cut(rest, " | ")
	return []string{name, cmp.Or(about, unknown)}
}

// markedRatio is bold if it misses its target.
func (r result) markedRatio() string {
	if r.Met || r.Ratio == 0 {
		return r.ratio()
	}
	return "**" + r.ratio() + "**"
}

func quotient(ours, theirs float64) string {
	if ours == 0 || theirs == 0 {
		return unknown
	}
	return fmt.Sprintf("%.2f", ours/theirs)
}

func tableLine(cells []string) string { return "| " + strings.Join(cells, " | ") + " |\n" }

func (t table) header() string {
	return tableLine(t.columns) + strings.Repeat("|---", len(t.columns)) + "|\n"
}

// fill rewrites a page's tables, and keeps the rest of it.
func fill(page string, tables []table, results map[string]result) (string, error) {
	for _, t := range tables {
		before, rest, found := strings.Cut(page, t.header())
		if !found {
			return "", fmt.Errorf("no table begins %q", t.header())
		}
		old, after, _ := strings.Cut("\n"+rest, "\n\n")
		var lines strings.Builder
		for _, cells := range t.lines(results, old) {
			lines.WriteString(tableLine(cells))
		}
		page = before + t.header() + lines.String() + "\n" + after
	}
	return page, nil
}
