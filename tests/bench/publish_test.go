//go:build linux

package main

import (
	"flag"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "write the manual's tables and chart from docs/performance.json")

func TestTheManualShowsTheKeptFigures(t *testing.T) {
	const root = "../.."
	kept, err := readFigures(root)
	must(t, err)
	files, err := render(root, kept)
	must(t, err)
	for path, want := range files {
		if *update {
			must(t, os.WriteFile(filepath.Join(root, path), []byte(want), 0o600))
		}
		got, err := os.ReadFile(filepath.Join(root, path))
		must(t, err)
		if string(got) != want {
			t.Errorf("%s differs from the kept figures; run this test with -update", path)
		}
	}
}

func TestFillingKeepsTheTextAndMarksAMiss(t *testing.T) {
	page := "Before\n\n" + headlineTable.header() + "\n" + programTable.header() + "| `net-1` | One connection | 1 |\n\nBetween\n\n" +
		primitiveTable.header() + "| `grpc` | Its own words | 1 | 2 |\n\nAfter\n"
	got, err := fill(page, []table{headlineTable, programTable, primitiveTable}, map[string]result{
		"grpc":           {Ours: 31_349, Peer: 999.6, Ratio: 0.5, OursCPU: 3},
		"net-1-far":      {Ours: 5e6, Peer: 2e6, Ratio: 2.5, RatioSpread: [2]float64{2, 3}, OursCPU: 3, PeerCPU: 4, Met: true},
		"net-bulk-20ms":  {Ratio: 0.9},
		"count-qp-alone": {Ours: 3482.6},
	})
	must(t, err)
	for _, want := range []string{
		"Before\n\n", "|\n\nBetween\n\n", "|\n\nAfter\n",
		"| The same on one connection | Package `net` | – | 2.50 |\n",
		"| `net-1` | One connection | 2.00 million/s | – | 2.50 (2.00–3.00) | – | – | – | – | 0.75 |\n",
		"| `net-bulk` | – | – | – | – | – | **0.90** | – | – | – |\n",
		"| `grpc` | Its own words | 31,300/s | 1,000/s | **0.50** | ≥ 0.95 | – |\n",
		"| `count-qp-alone` | – | 3,483 | – | – | none | – |\n",
	} {
		if !strings.Contains(got, want) {
			t.Errorf("no %q in:\n%s", want, got)
		}
	}
}

func TestASpreadHasTheScaleOfItsMedian(t *testing.T) {
	got := quantity(2500, [2]float64{999.6, 1_234_567}, microseconds)
	if got != "2.50 ms (1.00–1,230)" {
		t.Errorf("got %s", got)
	}
}

func TestEachHeadlineIsARate(t *testing.T) {
	for _, h := range headlines {
		if !slices.ContainsFunc(shapes, func(s shape) bool { return s.name == h.shape && !lessIsBetter(s.unit) }) {
			t.Errorf("no shape %s measures a rate", h.shape)
		}
	}
}
