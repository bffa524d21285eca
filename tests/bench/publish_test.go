//go:build linux

package main

import (
	"os"
	"strings"
	"testing"
)

func TestThePageAndItsChartShowTheKeptFigures(t *testing.T) {
	const base = "../../docs/performance"
	kept, page, err := readPublished(base)
	must(t, err)
	image, err := os.ReadFile(base + ".svg")
	must(t, err)
	filled, err := fill(page, kept)
	must(t, err)
	if filled != page || chart(kept) != string(image) {
		t.Error("they differ from performance.json; write them with -publish")
	}
}

func TestFillingKeepsTheTextAndMarksAMiss(t *testing.T) {
	page := "Before\n\n" + tables[0].header() + "\n" + tables[1].header() + "\nBetween\n\n" +
		tables[2].header() + "| `grpc` | Its own words | 1 | 2 |\n\n" + tables[3].header() + "\nAfter\n"
	got, err := fill(page, map[string]result{
		"grpc":           {Unit: "calls/s", Ours: 31_349, Peer: 999.6, OursSpread: [2]float64{99.96, 1_234_567}, PeerSpread: [2]float64{1, 10}, Ratio: 0.5, Target: 0.95},
		"net-1-far":      {Unit: microseconds, Ours: 0.5, Peer: 2, OursSpread: [2]float64{0.25, 1}, PeerSpread: [2]float64{2, 2}, Ratio: 0.25, RatioSpread: [2]float64{0.2, 0.3}, OursCPU: 3, PeerCPU: 4, Met: true},
		"count-qp-alone": {Unit: instructions, Ours: 3482.6},
	})
	must(t, err)
	for _, want := range []string{
		"Before\n\n", "|\n\nBetween\n\n", "|\n\nAfter\n",
		"| `grpc` | Its own words | 31,300/s (100–1,230,000) | 1,000/s (1.00–10.0) | **0.50** | – | – | ≥ 0.95 |\n",
		"| `net-1-far` | 0.500 µs (0.250–1.00) | 2.00 µs (2.00–2.00) | 0.25 (0.20–0.30) | 3.00 | 4.00 |\n",
		"| `net-1-near` | – | – | – | – | – |\n",
		"| `count-qp-alone` | 3,483 |\n",
	} {
		if !strings.Contains(got, want) {
			t.Errorf("no %q in:\n%s", want, got)
		}
	}
}
