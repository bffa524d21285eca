//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"time"
)

const (
	microseconds = "µs"
	smallSize    = 64
	bulkSize     = 1 << 20
	streamWrite  = 64 << 10
	concurrency  = 64
	// spin outlasts any gap in a round, so a spinning loop never sleeps.
	spin = 10 * time.Millisecond
)

// contender runs one round, and returns operations a second.
type contender func(ctx context.Context, length time.Duration) (float64, error)

// row is a comparison. One that has no peer runs only against the release.
type row struct {
	name, unit string
	// target is the most that a ratio of times may be, and the least of rates.
	target   float64
	ours     job
	peer     contender
	peerName string
	// release means that the peer is the release, doing our job.
	release bool
	// unreleased means that the release cannot do our job.
	unreleased bool
}

var rows = []row{
	{name: "shm-rtt", unit: microseconds, target: 2, peerName: "UCX ucp_am_lat, shared memory",
		ours: job{Kind: "echo", Size: smallSize, Width: 1, Spin: spin, Local: true}, peer: ucx(nil, "ucp_am_lat", smallSize, 1_500_000, 0.5)},
	{name: "shm-rate", unit: "messages/s", target: 1.5, peerName: "UCX ucp_am_bw, shared memory",
		ours: job{Kind: "flood", Size: smallSize, Width: 2, Spin: spin, Local: true}, peer: ucx(nil, "ucp_am_bw", smallSize, 5_000_000, 1)},
	{name: "shm-rate-single", unit: "messages/s", peerName: "UCX ucp_am_bw, shared memory",
		ours: job{Kind: "flood", Size: smallSize, Width: 2, Spin: spin, Local: true, Unbatched: true}, peer: ucx(nil, "ucp_am_bw", smallSize, 5_000_000, 1)},
	{name: "shm-bulk", unit: "bytes/s", target: 1, peerName: "UCX ucp_am_bw, shared memory",
		ours: job{Kind: "bulk", Size: bulkSize, Spin: spin, Local: true}, peer: ucx(nil, "ucp_am_bw", bulkSize, 8000, 1)},
	{name: "shm-sleep", unit: microseconds, target: 1, peerName: "a Unix socket",
		ours: job{Kind: "echo", Size: smallSize, Width: 1, Local: true}, peer: pair(job{Kind: "stream-echo", Size: smallSize, Network: "unix"})},
	{name: "shm-stream", unit: microseconds, target: 1, peerName: "a Unix socket",
		ours: job{Kind: "stream-echo", Size: smallSize, Local: true}, peer: pair(job{Kind: "stream-echo", Size: smallSize, Network: "unix"})},
	{name: "stream-rtt", unit: microseconds, target: 1.4, peerName: "package net",
		ours: job{Kind: "stream-echo", Size: smallSize}, peer: pair(job{Kind: "stream-echo", Size: smallSize, Network: "tcp"})},
	{name: "stream-bulk", unit: "bytes/s", target: 0.9, peerName: "package net",
		ours: job{Kind: "stream-bulk", Size: streamWrite}, peer: pair(job{Kind: "stream-bulk", Size: streamWrite, Network: "tcp"})},
	{name: "rtt-spin", unit: microseconds, target: 1.2, peerName: "UCX ucp_am_lat",
		ours: job{Kind: "echo", Size: smallSize, Width: 1, Spin: spin}, peer: ucx(overTCP, "ucp_am_lat", smallSize, 80_000, 0.5)},
	{name: "rtt-sleep", unit: microseconds, target: 1.15, peerName: "bare TCP on gnet's poller",
		ours: job{Kind: "echo", Size: smallSize, Width: 1}, peer: pair(job{Kind: "poller", Size: smallSize})},
	{name: "rate", unit: "messages/s", target: 5, peerName: "UCX ucp_am_bw",
		ours: job{Kind: "echo", Size: smallSize, Width: concurrency, Spin: spin}, peer: ucx(overTCP, "ucp_am_bw", smallSize, 150_000, 1)},
	{name: "rate-tcp", unit: "messages/s", target: 1, peerName: "TCP batched with bufio",
		ours: job{Kind: "echo", Size: smallSize, Width: concurrency, Spin: spin}, peer: pair(job{Kind: "batched-tcp", Size: smallSize, Width: concurrency})},
	{name: "bulk", unit: "bytes/s", target: 0.9, peerName: "UCX ucp_am_bw",
		ours: job{Kind: "bulk", Size: bulkSize, Spin: spin}, peer: ucx(overTCP, "ucp_am_bw", bulkSize, 3000, 1)},
	{name: "rpc-rtt", unit: microseconds, target: 0.5, peerName: "grpc-go over TCP",
		ours: job{Kind: "rpc", Size: smallSize, Width: 1, Spin: spin}, peer: pair(job{Kind: "grpc-tcp", Size: smallSize, Width: 1})},
	{name: "rpc-rtt-sleep", unit: microseconds, target: 0.5, peerName: "grpc-go over TCP",
		ours: job{Kind: "rpc", Size: smallSize, Width: 1}, peer: pair(job{Kind: "grpc-tcp", Size: smallSize, Width: 1})},
	{name: "rpc-rate", unit: "calls/s", target: 6, peerName: "grpc-go over TCP",
		ours: job{Kind: "rpc", Size: smallSize, Width: concurrency}, peer: pair(job{Kind: "grpc-tcp", Size: smallSize, Width: concurrency})},
	{name: "grpc", unit: "calls/s", target: 0.95, peerName: "grpc-go over TCP",
		ours: job{Kind: "grpc", Size: smallSize, Width: concurrency}, peer: pair(job{Kind: "grpc-tcp", Size: smallSize, Width: concurrency})},
	{name: "connect", unit: "connections/s", target: 0.4, peerName: "package net",
		ours: job{Kind: "connect", Size: smallSize}, peer: pair(job{Kind: "connect-tcp", Size: smallSize})},
	{name: "overhead", unit: microseconds, target: 0.35, ours: job{Kind: "overhead", Size: smallSize}},
	{name: "ibv-rtt", unit: microseconds, peerName: "ib_send_lat",
		ours: job{Kind: "echo", Size: smallSize, Width: 1, Spin: time.Second, Kernel: true}, peer: ibSendLat},
}

func (r row) measure(ctx context.Context, rounds int, length time.Duration) (result, error) {
	if r.ours.Kernel && os.Getenv(guestVariable) == "" {
		return measureInGuest(ctx, r, rounds, length)
	}
	var ours, peer []float64
	for round := range rounds {
		// The peer goes first, so that a missing one is reported at once.
		theirs, err := r.peer(ctx, length)
		if err != nil {
			return result{}, err
		}
		mine, err := pair(r.ours)(ctx, length)
		if err != nil {
			return result{}, err
		}
		ours, peer = append(ours, r.inUnit(mine)), append(peer, r.inUnit(theirs))
		fmt.Fprintf(os.Stderr, "%-13s round %d/%d: ours %.4g, peer %.4g %s\n", r.name, round+1, rounds, ours[round], peer[round], r.unit)
	}
	got := result{Unit: r.unit, Target: r.target, PeerName: r.peerName, Release: r.release}
	got.Ours, got.OursSpread = summarize(ours)
	got.Peer, got.PeerSpread = summarize(peer)
	got.Ratio = got.Ours / got.Peer
	if got.Met = got.Ratio >= r.target; r.unit == microseconds {
		got.Met = got.Ratio <= r.target || r.target == 0
	}
	return got, nil
}

func (r row) inUnit(perSecond float64) float64 {
	switch r.unit {
	case microseconds:
		return 1e6 / perSecond
	case "bytes/s":
		return perSecond * float64(r.ours.Size)
	}
	return perSecond
}
