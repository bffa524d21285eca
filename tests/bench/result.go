//go:build linux

package main

import (
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"text/tabwriter"
)

// The units that need more than their name. Any other counts operations a second.
const (
	microseconds   = "µs"
	bytesPerSecond = "bytes/s"
	instructions   = "instructions"
)

func lessIsBetter(unit string) bool { return unit == microseconds || unit == instructions }

// result is a row's figures. Those of the peer are zero if it has none.
type result struct {
	Unit        string     `json:"unit"`
	Ours        float64    `json:"ours"`
	Peer        float64    `json:"peer"`
	Ratio       float64    `json:"ratio"`
	OursSpread  [2]float64 `json:"ours_spread"`
	PeerSpread  [2]float64 `json:"peer_spread"`
	RatioSpread [2]float64 `json:"ratio_spread,omitzero"`
	// The CPU times are both processes' microseconds for an operation, or in a row of
	// bytes for a MiB. They are zero where that is not known.
	OursCPU float64 `json:"ours_cpu,omitzero"`
	PeerCPU float64 `json:"peer_cpu,omitzero"`
	Met     bool    `json:"met"`
	// Target is zero for a row that is only reported.
	Target   float64 `json:"target"`
	PeerName string  `json:"peer_name"`
}

// bound words the target.
func (r result) bound() string {
	switch {
	case r.Target == 0:
		return "none"
	case lessIsBetter(r.Unit):
		return fmt.Sprintf("≤ %g", r.Target)
	}
	return fmt.Sprintf("≥ %g", r.Target)
}

func (r result) meetsTarget() bool {
	if lessIsBetter(r.Unit) {
		return r.Target == 0 || r.Ratio <= r.Target
	}
	return r.Ratio >= r.Target
}

func summarize(samples []float64) (median float64, spread [2]float64) {
	n := len(samples)
	if n == 0 {
		return 0, spread
	}
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(n-1)/2] + sorted[n/2]) / 2, [2]float64{sorted[0], sorted[n-1]}
}

// adjacentRatios divides each of our rounds by the peer's just before it and just after it.
// The machine's speed changes from second to second, and neighbours have seen the same one.
func adjacentRatios(ours, peer []float64) (ratios []float64) {
	for i, theirs := range peer {
		if i > 0 {
			ratios = append(ratios, ours[i-1]/theirs)
		}
		ratios = append(ratios, ours[i]/theirs)
	}
	return ratios
}

func printTable(results map[string]result) error {
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "row\tours (min–max)\tpeer (min–max)\tratio\tCPU µs, ours\tpeer\ttarget\t\tpeer is")
	for _, name := range inOrder(results) {
		got, verdict := results[name], ""
		if !got.Met {
			verdict = "MISSED"
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\n", name,
			quantity(got.Ours, got.OursSpread, got.Unit), quantity(got.Peer, got.PeerSpread, got.Unit),
			got.ratio(), rounded(got.OursCPU), rounded(got.PeerCPU), got.bound(), verdict, got.PeerName)
	}
	return w.Flush()
}

// inOrder sorts the names of results as the rows are.
func inOrder(results map[string]result) (names []string) {
	for _, r := range rows {
		_, measured := results[r.name]
		if measured {
			names = append(names, r.name)
		}
	}
	return names
}

// unknown stands for a figure that a row does not have.
const unknown = "–"

func (r result) ratio() string {
	switch {
	case r.Ratio == 0:
		return unknown
	case r.RatioSpread[0] == r.RatioSpread[1]:
		return fmt.Sprintf("%.2f", r.Ratio)
	}
	return fmt.Sprintf("%.2f (%.2f–%.2f)", r.Ratio, r.RatioSpread[0], r.RatioSpread[1])
}

// figure writes a value with its unit.
func figure(value float64, unit string) string {
	switch {
	case value == 0:
		return unknown
	case unit == instructions:
		return withCommas(int(math.Round(value)))
	}
	scale, suffix := scaleOf(value, unit)
	return rounded(value/scale) + suffix
}

// quantity is a figure with the least and the most of its rounds.
func quantity(median float64, spread [2]float64, unit string) string {
	if median == 0 || unit == instructions {
		return figure(median, unit)
	}
	scale, _ := scaleOf(median, unit)
	return fmt.Sprintf("%s (%s–%s)", figure(median, unit), rounded(spread[0]/scale), rounded(spread[1]/scale))
}

func scaleOf(value float64, unit string) (scale float64, suffix string) {
	switch {
	case unit == microseconds && value >= 1e3:
		return 1e3, " ms"
	case unit == microseconds:
		return 1, " µs"
	case unit == bytesPerSecond && value < 1e8:
		return 1e6, " MB/s"
	case unit == bytesPerSecond:
		return 1e9, " GB/s"
	case value >= 1e6:
		return 1e6, " million/s"
	}
	return 1, "/s"
}

// rounded writes three significant digits.
func rounded(x float64) string {
	if x == 0 {
		return unknown
	}
	x, _ = strconv.ParseFloat(strconv.FormatFloat(x, 'e', 2, 64), 64)
	if x < 100 {
		return strconv.FormatFloat(x, 'f', 2-int(math.Floor(math.Log10(max(x, 0.001)))), 64)
	}
	return withCommas(int(x))
}

func withCommas(n int) string {
	digits := strconv.Itoa(n)
	for at := len(digits) - 3; at > 0; at -= 3 {
		digits = digits[:at] + "," + digits[at:]
	}
	return digits
}
