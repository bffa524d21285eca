//go:build linux

// Bench compares rdmareactor with what users would pick instead, or with its own
// release. Client and server are separate processes, and our rounds and the peer's
// alternate. docs/performance.md has the method.
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	var err error
	role := os.Getenv(roleVariable)
	if role != "" {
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

// publishedRounds is the fewest rounds behind a figure in the manual.
const publishedRounds = 5

type options struct {
	only                                       string
	rounds                                     int
	length                                     time.Duration
	seed                                       uint64
	list, json, scale, againstRelease, publish bool
}

func parseOptions() (o options, err error) {
	flag.StringVar(&o.only, "only", "", "run only these `rows`, separated by commas; * stands for any text")
	flag.BoolVar(&o.list, "list", false, "print the names of the rows, and run nothing")
	flag.IntVar(&o.rounds, "rounds", publishedRounds, "rounds for each side")
	flag.DurationVar(&o.length, "time", 300*time.Millisecond, "length of one round; rows that need longer take it")
	flag.Uint64Var(&o.seed, "seed", 0, "draw sizes and counts near those of each row; 0 keeps the rows' own")
	flag.BoolVar(&o.json, "json", false, "print one JSON object in place of the table")
	flag.BoolVar(&o.scale, "scale", false, "report on idle connections, fairness and message sizes instead")
	flag.BoolVar(&o.againstRelease, "release", false, "compare each row with the release, built from git history, in place of its peer")
	flag.BoolVar(&o.publish, "publish", false, "write each row's figures into docs/performance.md, its chart and the README")
	flag.Parse()
	switch {
	case o.rounds < 1 || o.length <= 0 || flag.NArg() > 0:
		err = errors.New("use a positive -rounds and -time, and no other arguments")
	case o.scale && o.againstRelease:
		err = errors.New("-scale and -release cannot be combined")
	case o.publish && (o.scale || o.againstRelease || o.seed != 0 || o.rounds < publishedRounds):
		err = fmt.Errorf("-publish takes at least %d -rounds, and no -scale, -release or -seed", publishedRounds)
	}
	return o, err
}

func run(ctx context.Context) error {
	o, err := parseOptions()
	if err != nil {
		return err
	}
	if o.scale {
		return reportScale(ctx, o.only, o.rounds, o.length)
	}
	chosen, err := choose(o.only, rows, func(r row) string { return r.name })
	if err != nil {
		return err
	}
	if o.list {
		for _, r := range chosen {
			fmt.Println(r.name)
		}
		return nil
	}
	dir, err := os.MkdirTemp("", "bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	err = buildForCounts(ctx, dir, chosen)
	if err != nil {
		return err
	}
	if o.againstRelease {
		chosen, err = withReleaseAsPeer(ctx, dir, chosen)
		if err != nil {
			return err
		}
	}
	results, err := measureAll(ctx, o, chosen)
	if o.json {
		return errors.Join(err, json.NewEncoder(os.Stdout).Encode(results))
	}
	return errors.Join(err, printTable(results))
}

// measureAll goes on after a row has failed. It publishes row by row, so that a run that
// is interrupted keeps what it has.
func measureAll(ctx context.Context, o options, chosen []row) (map[string]result, error) {
	results := map[string]result{}
	var failures []error
	for _, r := range chosen {
		got, err := r.measure(ctx, o)
		if ctx.Err() != nil {
			return results, ctx.Err()
		}
		if err == nil {
			results[r.name] = got
		}
		if err == nil && o.publish {
			err = publish(ctx, r.name, got)
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", r.name, err))
		}
	}
	return results, errors.Join(failures...)
}

// choose returns, in their own order, those whose names match one of the patterns in only.
func choose[T any](only string, all []T, nameOf func(T) string) ([]T, error) {
	wanted := map[string]bool{}
	for pattern := range strings.SplitSeq(cmp.Or(strings.ToLower(only), "*"), ",") {
		var names []string
		found := false
		for _, each := range all {
			name := nameOf(each)
			names = append(names, name)
			matches, _ := path.Match(strings.TrimSpace(pattern), name)
			wanted[name] = wanted[name] || matches
			found = found || matches
		}
		if !found {
			return nil, fmt.Errorf("no row matches %q; there are %s", pattern, strings.Join(names, ", "))
		}
	}
	return slices.DeleteFunc(slices.Clone(all), func(each T) bool { return !wanted[nameOf(each)] }), nil
}
