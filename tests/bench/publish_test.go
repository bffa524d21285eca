//go:build linux

package main

import (
	"os"
	"strings"
	"testing"
)

func TestThePageAndItsChartShowTheKeptFigures(t *testing.T) {
	const base = "../../docs/performance"
	var kept figures
	if err := readJSON(base+".json", &kept); err != nil {
		t.Fatal(err)
	}
	page, _ := os.ReadFile(base + ".md")
	image, _ := os.ReadFile(base + ".svg")
	if filled, err := kept.fill(string(page)); err != nil || filled != string(page) || chart(kept.Peers) != string(image) {
		t.Errorf("they differ from performance.json (%v); write them with -publish", err)
	}
}

func TestFillingKeepsTheTextAndMarksAMiss(t *testing.T) {
	page := "Before\n\n" + peersHeader + "| `grpc` | Its own words | 1 | 2 | 3 | 4 |\n\nBetween\n\n" + releaseHeader + "\nAfter\n"
	got, err := figures{Peers: map[string]result{
		"grpc":    {Unit: "calls/s", Ours: 31_349, Peer: 999.6, OursSpread: [2]float64{99.96, 1_234_567}, PeerSpread: [2]float64{1, 10}, Ratio: 0.5, Target: 0.95},
		"shm-rtt": {Unit: microseconds, Ours: 0.5, Peer: 2, OursSpread: [2]float64{0.25, 1}, PeerSpread: [2]float64{2, 2}, Ratio: 0.25, Met: true, PeerName: "UCX"},
	}}.fill(page)
	want := strings.Replace(page, "| `grpc` | Its own words | 1 | 2 | 3 | 4 |\n",
		"| `shm-rtt` | Against UCX | 0.500 µs (0.250–1.00) | 2.00 µs (2.00–2.00) | 0.25 | none |\n"+
			"| `grpc` | Its own words | 31,300/s (100–1,230,000) | 1,000/s (1.00–10.0) | **0.50** | ≥ 0.95 |\n", 1)
	if err != nil || got != want {
		t.Errorf("got %v:\n%s\nwant:\n%s", err, got, want)
	}
}
