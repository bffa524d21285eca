//go:build linux

package main

import "time"

// spin outlasts any gap in a round, so a spinning loop never sleeps.
const spin = 10 * time.Millisecond

const stockGRPC = "grpc-go over TCP"

// transportRows show one layer at a time, mostly on one connection.
var transportRows = []row{
	{name: "shm-rtt", unit: microseconds, target: 2, peerName: "UCX ucp_am_lat, shared memory",
		ours: job{Kind: "echo", Size: smallSize, Width: 1, Spin: spin, Rings: true}, peer: ucx(nil, "ucp_am_lat", 1_500_000, 0.5)},
	{name: "shm-rate", unit: "messages/s", target: 1.5, peerName: "UCX ucp_am_bw, shared memory",
		ours: job{Kind: "flood", Size: smallSize, Width: 2, Spin: spin, Rings: true}, peer: ucx(nil, "ucp_am_bw", 5_000_000, 1)},
	{name: "shm-rate-single", unit: "messages/s", peerName: "UCX ucp_am_bw, shared memory",
		ours: job{Kind: "flood", Size: smallSize, Width: 2, Spin: spin, Rings: true, Unbatched: true}, peer: ucx(nil, "ucp_am_bw", 5_000_000, 1)},
	{name: "shm-bulk", unit: bytesPerSecond, target: 1, peerName: "UCX ucp_am_bw, shared memory",
		ours: job{Kind: "bulk", Size: mib, Spin: spin, Rings: true}, peer: ucx(nil, "ucp_am_bw", 8000, 1)},
	{name: "shm-sleep", unit: microseconds, target: 1, peerName: "a Unix socket",
		ours: job{Kind: "echo", Size: smallSize, Width: 1, Rings: true}, peer: ofKind("stream-echo", "unix")},
	{name: "shm-stream", unit: microseconds, target: 1, peerName: "a Unix socket",
		ours: job{Kind: "stream-echo", Size: smallSize, Rings: true}, peer: onNetwork("unix")},
	{name: "stream-rtt", unit: microseconds, target: 1.4, peerName: "package net",
		ours: job{Kind: "stream-echo", Size: smallSize}, peer: onNetwork("tcp")},
	{name: "stream-bulk", unit: bytesPerSecond, target: 0.9, peerName: "package net",
		ours: job{Kind: "stream-bulk", Size: 64 * kib}, peer: onNetwork("tcp")},
	{name: "rtt-spin", unit: microseconds, target: 1.2, peerName: "UCX ucp_am_lat",
		ours: job{Kind: "echo", Size: smallSize, Width: 1, Spin: spin}, peer: ucx(overTCP, "ucp_am_lat", 80_000, 0.5)},
	{name: "rtt-sleep", unit: microseconds, target: 1.15, peerName: "bare TCP on gnet's poller",
		ours: job{Kind: "echo", Size: smallSize, Width: 1}, peer: ofKind("poller", "tcp")},
	{name: "rate", unit: "messages/s", target: 5, peerName: "UCX ucp_am_bw",
		ours: job{Kind: "echo", Size: smallSize, Width: concurrency, Spin: spin}, peer: ucx(overTCP, "ucp_am_bw", 150_000, 1)},
	{name: "rate-tcp", unit: "messages/s", target: 1, peerName: "TCP batched with bufio",
		ours: job{Kind: "echo", Size: smallSize, Width: concurrency, Spin: spin}, peer: ofKind("batched-tcp", "tcp")},
	{name: "rate-tcp-sleep", unit: "messages/s", target: 1, peerName: "TCP batched with bufio",
		ours: job{Kind: "echo", Size: smallSize, Width: concurrency}, peer: ofKind("batched-tcp", "tcp")},
	{name: "bulk", unit: bytesPerSecond, target: 0.9, peerName: "UCX ucp_am_bw",
		ours: job{Kind: "bulk", Size: mib, Spin: spin}, peer: ucx(overTCP, "ucp_am_bw", 3000, 1)},
	{name: "bulk-tcp", unit: bytesPerSecond, target: 1, peerName: "package net",
		ours: job{Kind: "bulk", Size: mib}, peer: ofKind("stream-bulk", "tcp")},
	{name: "rpc-rtt", unit: microseconds, target: 0.5, peerName: stockGRPC,
		ours: job{Kind: "rpc", Size: smallSize, Width: 1, Spin: spin}, peer: ofKind("unary", "tcp")},
	{name: "rpc-rtt-sleep", unit: microseconds, target: 0.5, peerName: stockGRPC,
		ours: job{Kind: "rpc", Size: smallSize, Width: 1}, peer: ofKind("unary", "tcp")},
	{name: "rpc-rate", unit: "calls/s", target: 6, peerName: stockGRPC,
		ours: job{Kind: "rpc", Size: smallSize, Width: concurrency}, peer: ofKind("unary", "tcp")},
	{name: "grpc", unit: "calls/s", target: 0.95, peerName: stockGRPC,
		ours: job{Kind: "unary", Size: smallSize, Width: concurrency}, peer: onNetwork("tcp")},
	{name: "connect", unit: "connections/s", target: 0.4, peerName: "package net",
		ours: job{Kind: "connect", Size: smallSize}, peer: ofKind("connect-tcp", "tcp")},
	{name: "overhead", unit: microseconds, ours: job{Kind: "overhead", Size: smallSize}},
	{name: "ibv-rtt", unit: microseconds, peerName: "ib_send_lat",
		ours: job{Kind: "echo", Size: smallSize, Width: 1, Spin: time.Second, Kernel: true}, peer: ibSendLat},
	{name: "native-rate", unit: "calls/s", target: 5, peerName: stockGRPC,
		ours: job{Kind: "unary", Native: true, Size: smallSize, Width: concurrency}, peer: onNetwork("tcp")},
	{name: "native-rtt", unit: microseconds, target: 0.4, peerName: stockGRPC,
		ours: job{Kind: "unary", Native: true, Size: smallSize, Width: 1}, peer: onNetwork("tcp")},
	{name: "native-tls", unit: "calls/s", target: 4, peerName: stockGRPC + " with TLS",
		ours: job{Kind: "unary", Native: true, TLS: true, Size: smallSize, Width: concurrency}, peer: onNetwork("tcp")},
	{name: "native-stream", unit: "messages/s", target: 1.5, peerName: stockGRPC,
		ours: job{Kind: "grpc-stream", Native: true, Size: smallSize}, peer: onNetwork("tcp")},
	{name: "native-drpc", unit: microseconds, target: 1, peerName: "storj.io/drpc over TCP",
		ours: job{Kind: "unary", Native: true, Size: smallSize, Width: 1}, peer: ofKind("drpc", "tcp")},
	besideCallRow("native-push-near", job{Near: true}),
	besideCallRow("native-push-far", job{}),
	besideCallRow("native-pull-near", job{Upload: true, Near: true}),
	besideCallRow("native-pull-far", job{Upload: true}),
	{name: "resume-rate", unit: "messages/s", target: 0.8, peerName: "the same without resuming",
		ours: job{Kind: "echo", Size: smallSize, Width: concurrency, Spin: spin, Resume: true}, peer: instead(func(j *job) { j.Resume = false })},
	{name: "transfer-bulk", unit: bytesPerSecond, target: 0.9, peerName: "a TCP copy",
		ours: job{Kind: "transfer", Upload: true, Memory: 1024 * mib, Size: 1024 * mib, Width: 1}, peer: ofKind("transfer-tcp", "tcp")},
	{name: "transfer-pages", unit: bytesPerSecond, target: 0.8, peerName: "TCP with writev and readv",
		ours: job{Kind: "transfer", Upload: true, Memory: 1024 * mib, Size: 16 * kib, Width: 4096}, peer: ofKind("transfer-tcp", "tcp")},
}

// besideCall is the kind of job that moves bulk data beside a call.
const besideCall = "beside-call"

func besideCallRow(name string, j job) row {
	j.Kind, j.Native, j.Memory, j.Size, j.Width = besideCall, true, transferMemory, 4*mib, 1
	return row{name: name, unit: bytesPerSecond, target: 0.8, peerName: "a TCP copy", ours: j, peer: ofKind("transfer-tcp", "tcp")}
}
