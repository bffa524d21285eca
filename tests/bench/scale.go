//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"time"
)

// report is one of the tables of -scale.
type report struct {
	name  string
	print func(s sampler) error
}

var reports = []report{{"idle", reportIdle}, {"fairness", reportFairness}, {"threshold", reportThreshold}, {"locked", reportLocked}}

type sampler struct {
	ctx    context.Context
	rounds int
	length time.Duration
}

func reportScale(ctx context.Context, only string, rounds int, length time.Duration) error {
	chosen, err := choose(only, reports, func(r report) string { return r.name })
	for i := 0; err == nil && i < len(chosen); i++ {
		err = chosen[i].print(sampler{ctx, rounds, length})
	}
	return err
}

// medians alternates the jobs, and returns the median of one figure for each.
func (s sampler) medians(figure func(outcome) float64, jobs ...job) ([]float64, error) {
	samples := make([][]float64, len(jobs))
	for range s.rounds {
		for i, j := range jobs {
			got, err := j.run(s.ctx, s.length)
			if err != nil {
				return nil, err
			}
			samples[i] = append(samples[i], figure(got))
		}
	}
	medians := make([]float64, len(jobs))
	for i := range jobs {
		medians[i], _ = summarize(samples[i])
	}
	return medians, nil
}

func roundTrip(o outcome) float64 { return 1e6 / o.PerSecond }

func reportIdle(s sampler) error {
	fmt.Println("Idle connections on iwarp, as the dialling process sees them")
	for _, j := range []job{{Idle: 100}, {Idle: 1000}, {Idle: 10_000}, {Idle: 10_000, NoHeartbeat: true}, {Idle: 1000, Resume: true}} {
		j.Kind, j.Size = "idle", smallSize
		// Two heartbeat periods.
		got, err := j.run(s.ctx, 10*time.Second)
		if err != nil {
			return err
		}
		fmt.Printf("  %5d, heartbeats %-5v  resumable %-5v  opened in %-6v  %5.1f KiB each  %4.1f%% of a core  %d more goroutines\n",
			j.Idle, !j.NoHeartbeat, j.Resume, got.Connect.Round(time.Millisecond), got.BytesEach/1024, 100*got.CPU, got.Goroutines)
	}
	alone := job{Kind: "idle", Size: smallSize, Width: 1, Spin: spin}
	among := alone
	among.Idle = 10_000
	times, err := s.medians(roundTrip, alone, among)
	if err == nil {
		fmt.Printf("  one active connection: %.1f µs alone, %.1f µs among 10,000 (%.2f×)\n", times[0], times[1], times[1]/times[0])
	}
	return err
}

func reportFairness(s sampler) error {
	alone := job{Kind: "idle", Size: smallSize, Width: 1}
	beside := alone
	beside.Flood = true
	p99, err := s.medians(func(o outcome) float64 { return float64(o.P99.Microseconds()) }, alone, beside)
	if err == nil {
		fmt.Printf("p99 of a round trip: %.0f µs alone, %.0f µs beside a connection with %d echoes in flight\n", p99[0], p99[1], floodWidth)
	}
	return err
}

func reportThreshold(s sampler) error {
	fmt.Println("Round trip of one message on iwarp, split or fetched by Read")
	for size := 16 << 10; size <= 1<<20; size *= 2 {
		split := job{Kind: "echo", Size: size, Width: 1, Spin: spin, ReadThreshold: -1}
		fetched := split
		fetched.ReadThreshold = 1
		times, err := s.medians(roundTrip, split, fetched)
		if err != nil {
			return err
		}
		fmt.Printf("  %4d KiB  %6.1f µs split  %6.1f µs by Read\n", size>>10, times[0], times[1])
	}
	return nil
}

func reportLocked(s sampler) error {
	if os.Getenv(guestVariable) == "" {
		_, err := runInGuest(s.ctx, false, "-scale", "-only", "locked", "-rounds", strconv.Itoa(s.rounds))
		return err
	}
	fmt.Println("Locked memory on ibv over Soft-RoCE")
	for _, n := range []int{1, 100, 1000} {
		got, err := job{Kind: "idle", Size: smallSize, Idle: n, Kernel: true, NoHeartbeat: true}.run(s.ctx, s.length)
		if err != nil {
			return err
		}
		fmt.Printf("  %4d connections  %5d KiB\n", n, got.LockedKiBAll)
	}
	return nil
}
