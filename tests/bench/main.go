//go:build linux

// Bench compares rdmareactor with what users would pick instead, or with its own
// release. Client and server are separate processes, ours and the peer's alternate,
// and each figure is the median of the rounds. docs/performance.md has the method.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"text/tabwriter"
	"time"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	var err error
	if role := os.Getenv(roleVariable); role != "" {
		stop()
		err = play(role)
	} else {
		err = run(ctx)
		stop()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

// result is a row's figures.
type result struct {
	Unit       string     `json:"unit"`
	Ours       float64    `json:"ours"`
	Peer       float64    `json:"peer"`
	Ratio      float64    `json:"ratio"`
	OursSpread [2]float64 `json:"ours_spread"`
	PeerSpread [2]float64 `json:"peer_spread"`
	Met        bool       `json:"met"`
	// Target is zero for a row that is only reported.
	Target   float64 `json:"target"`
	PeerName string  `json:"peer_name"`
	Release  bool    `json:"release,omitempty"`
}

// bound words the target.
func (r result) bound() string {
	switch {
	case r.Target == 0:
		return "none"
	case r.Unit == microseconds:
		return fmt.Sprintf("≤ %g", r.Target)
	}
	return fmt.Sprintf("≥ %g", r.Target)
}

func run(ctx context.Context) error {
	only := flag.String("only", "", "run only these `rows`, separated by commas")
	asJSON := flag.Bool("json", false, "print one JSON object in place of the table")
	rounds := flag.Int("rounds", 5, "rounds for each side, at least 5")
	length := flag.Duration("time", time.Second, "length of one round")
	scale := flag.Bool("scale", false, "report on idle connections, fairness and message sizes instead")
	againstRelease := flag.Bool("release", false, "compare each row with the release, built from git history, in place of its peer")
	published := flag.String("publish", "", "run nothing, and put the figures of a `file` from -json in docs/performance.md and its chart")
	flag.Parse()
	if *rounds < 5 || *length <= 0 || flag.NArg() > 0 {
		return errors.New("use at least 5 -rounds, a positive -time and no other arguments")
	}
	if *published != "" {
		return publish(ctx, *published)
	}
	if *scale && *againstRelease {
		return errors.New("-scale and -release cannot be combined")
	}
	if *scale {
		return reportScale(ctx, *only, *rounds, *length)
	}
	chosen, err := choose(*only, rows, func(r row) string { return r.name })
	if err != nil {
		return err
	}
	if *againstRelease {
		dir, err := os.MkdirTemp("", "bench")
		if err != nil {
			return err
		}
		defer os.RemoveAll(dir)
		if chosen, err = withReleaseAsPeer(ctx, dir, chosen); err != nil {
			return err
		}
	}
	results, failures := map[string]result{}, []error(nil)
	for _, r := range chosen {
		if r.peer == nil {
			if *only != "" {
				failures = append(failures, fmt.Errorf("%s has no peer but the release; add -release", r.name))
			}
			continue
		}
		got, err := r.measure(ctx, *rounds, *length)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", r.name, err))
			continue
		}
		results[r.name] = got
	}
	if *asJSON {
		failures = append(failures, json.NewEncoder(os.Stdout).Encode(results))
	} else {
		failures = append(failures, printTable(chosen, results))
	}
	return errors.Join(failures...)
}

func choose[T any](only string, all []T, nameOf func(T) string) ([]T, error) {
	if only == "" {
		return all, nil
	}
	var names []string
	for _, each := range all {
		names = append(names, nameOf(each))
	}
	var chosen []T
	for name := range strings.SplitSeq(strings.ToLower(only), ",") {
		i := slices.Index(names, strings.TrimSpace(name))
		if i < 0 {
			return nil, fmt.Errorf("no row %q; there are %s", name, strings.Join(names, ", "))
		}
		chosen = append(chosen, all[i])
	}
	return chosen, nil
}

func printTable(chosen []row, results map[string]result) error {
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "row\tunit\tours (min–max)\tpeer (min–max)\tratio\ttarget\t\tpeer is")
	for _, r := range chosen {
		got, ok := results[r.name]
		if !ok {
			continue
		}
		verdict := "met"
		if r.target == 0 {
			verdict = ""
		} else if !got.Met {
			verdict = "MISSED"
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%.2f\t%s\t%s\t%s\n", r.name, r.unit,
			figure(got.Ours, got.OursSpread), figure(got.Peer, got.PeerSpread), got.Ratio, got.bound(), verdict, r.peerName)
	}
	return w.Flush()
}

func figure(median float64, spread [2]float64) string {
	if spread[1] >= 1000 {
		return fmt.Sprintf("%.0f (%.0f–%.0f)", median, spread[0], spread[1])
	}
	return fmt.Sprintf("%.3g (%.3g–%.3g)", median, spread[0], spread[1])
}

func summarize(samples []float64) (median float64, spread [2]float64) {
	sorted := slices.Sorted(slices.Values(samples))
	n := len(sorted)
	return (sorted[(n-1)/2] + sorted[n/2]) / 2, [2]float64{sorted[0], sorted[n-1]}
}
