//go:build linux

package main

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"time"
)

const (
	kib = 1 << 10
	mib = 1 << 20

	smallSize   = 64
	concurrency = 64
)

// contender runs one round of the work that our job describes.
type contender func(ctx context.Context, ours job, length time.Duration) (outcome, error)

// instead is a contender that runs our job with a change.
func instead(change func(*job)) contender {
	return func(ctx context.Context, j job, length time.Duration) (outcome, error) {
		change(&j)
		return j.run(ctx, length)
	}
}

// onNetwork runs the same program on package net.
func onNetwork(network string) contender {
	return instead(func(j *job) { j.Network = network })
}

// ofKind runs another program, on package net, with our sizes and counts.
func ofKind(kind, network string) contender {
	return instead(func(j *job) { j.Kind, j.Network = kind, network })
}

// row is a comparison, or a figure of ours alone if it has no peer.
type row struct {
	name, unit string
	// target is the most that a ratio of times may be, and the least of rates.
	target   float64
	ours     job
	peer     contender
	peerName string
}

var rows = slices.Concat(programRows(), linkRows(), transportRows, regionRows, folderRows, countRows())

func (r row) measure(ctx context.Context, o options) (result, error) {
	if r.ours.Kernel && os.Getenv(guestVariable) == "" {
		return measureInGuest(ctx, r.name, o)
	}
	if r.unit == instructions {
		o.rounds = 1
	}
	j := r.ours.varied(o.seed)
	var ours, peer samples
	for round := range o.rounds {
		// The peer goes first, so that a missing one is reported at once.
		if r.peer != nil {
			theirs, err := r.peer(ctx, j, o.length)
			if err != nil {
				return result{}, err
			}
			peer.add(r.unit, j, theirs)
		}
		mine, err := j.run(ctx, o.length)
		if err != nil {
			return result{}, err
		}
		ours.add(r.unit, j, mine)
		fmt.Fprintf(os.Stderr, "%-24s round %d/%d: ours %.4g, peer %.4g %s\n", r.name, round+1, o.rounds, ours.values[round], peer.values[min(round, len(peer.values)):], r.unit)
	}
	got := result{Unit: r.unit, Target: r.target, PeerName: r.peerName}
	got.Ours, got.OursSpread = summarize(ours.values)
	got.Peer, got.PeerSpread = summarize(peer.values)
	got.Ratio, got.RatioSpread = summarize(adjacentRatios(ours.values, peer.values))
	got.OursCPU, _ = summarize(ours.cpu)
	got.PeerCPU, _ = summarize(peer.cpu)
	got.Met = got.meetsTarget()
	return got, nil
}

// samples are one side's rounds, in the units of a result.
type samples struct{ values, cpu []float64 }

func (s *samples) add(unit string, j job, got outcome) {
	value, cpu := got.PerSecond, got.CPUEach*1e6
	switch {
	case unit == instructions:
		value = got.Instructions
	case got.P99 > 0:
		value = got.P99.Seconds() * 1e6
	case unit == microseconds:
		value = 1e6 / got.PerSecond
	case unit == bytesPerSecond:
		value *= float64(j.Size)
		cpu *= mib / float64(j.Size)
	}
	s.values = append(s.values, value)
	s.cpu = append(s.cpu, cpu)
}

// varied draws the job's sizes and counts from between four fifths and five quarters of
// what they are. A count of one stays, and rows of one shape draw alike.
func (j job) varied(seed uint64) job {
	if seed == 0 {
		return j
	}
	random := rand.New(rand.NewPCG(seed, uint64(j.Size+j.Width+j.Conns)))
	for _, n := range []*int{&j.Size, &j.Width, &j.Conns} {
		*n = int(math.Round(float64(*n) * math.Pow(1.25, 2*random.Float64()-1)))
	}
	if j.Memory > 0 {
		j.Size = min(j.Size, j.Memory)
	}
	return j
}
