//go:build linux

package main

import "time"

// shape is one way in which a program is used. It runs on the stock stack and on ours,
// with default settings, and should be no slower on ours.
type shape struct {
	name, unit string
	job        job
	// bulk shapes also run on each of the links.
	bulk bool
}

const (
	transferMemory = 256 * mib
	transferBatch  = 16 * mib
)

func pages(size int, upload bool) job {
	return job{Kind: "transfer", Memory: transferMemory, Size: size, Width: transferBatch / size, Upload: upload}
}

var shapes = []shape{
	{name: "net-1", unit: "replies/s", job: job{Kind: "stream-echo", Size: smallSize, Conns: 1}},
	{name: "net-16", unit: "replies/s", job: job{Kind: "stream-echo", Size: smallSize, Conns: 16}},
	{name: "net-256", unit: "replies/s", job: job{Kind: "stream-echo", Size: smallSize, Conns: 256}},
	{name: "net-2000", unit: "replies/s", job: job{Kind: "stream-echo", Size: smallSize, Conns: 2000}},
	{name: "net-bulk", unit: bytesPerSecond, bulk: true, job: job{Kind: "stream-bulk", Size: 64 * kib}},
	{name: "http-small", unit: "replies/s", job: job{Kind: "http", Size: 512, Conns: concurrency}},
	{name: "http-download", unit: bytesPerSecond, bulk: true, job: job{Kind: "http", Size: 64 * mib, Conns: 1}},
	{name: "http-connect", unit: "replies/s", job: job{Kind: "http", Size: 512, Conns: 8, Redial: true}},
	{name: "grpc-unary", unit: "calls/s", job: job{Kind: "unary", Size: 512, Width: 256}},
	{name: "native-clients", unit: "calls/s", job: job{Kind: "unary", Native: true, Size: smallSize, Width: 1, Conns: concurrency}},
	{name: "native-4k", unit: "calls/s", job: job{Kind: "unary", Native: true, Size: 4 * kib, Width: 16}},
	{name: "native-64k", unit: "calls/s", job: job{Kind: "unary", Native: true, Size: 64 * kib, Width: 16}},
	{name: "native-2m", unit: "calls/s", bulk: true, job: job{Kind: "unary", Native: true, Size: 2 * mib, Width: 4}},
	{name: "native-down", unit: bytesPerSecond, bulk: true, job: job{Kind: "grpc-stream", Native: true, Size: mib}},
	{name: "native-up", unit: bytesPerSecond, bulk: true, job: job{Kind: "grpc-stream", Native: true, Size: mib, Upload: true}},
	{name: "native-p99-down", unit: microseconds, bulk: true, job: job{Kind: "grpc-beside", Native: true, Size: mib}},
	{name: "native-p99-up", unit: microseconds, bulk: true, job: job{Kind: "grpc-beside", Native: true, Size: mib, Upload: true}},
	{name: "transfer-read-4k", unit: bytesPerSecond, bulk: true, job: pages(4*kib, false)},
	{name: "transfer-read-64k", unit: bytesPerSecond, bulk: true, job: pages(64*kib, false)},
	{name: "transfer-write-4k", unit: bytesPerSecond, bulk: true, job: pages(4*kib, true)},
	{name: "transfer-write-64k", unit: bytesPerSecond, bulk: true, job: pages(64*kib, true)},
}

func (s shape) row(place string) row {
	r := row{name: s.name + "-" + place, unit: s.unit, target: 1, ours: s.job, peer: onNetwork("tcp"), peerName: "package net"}
	switch s.job.Kind {
	case "unary", "grpc-stream", "grpc-beside":
		r.peerName = stockGRPC
	case "transfer":
		r.peer, r.peerName = ofKind("transfer-tcp", "tcp"), "TCP with writev and readv"
	}
	return r
}

func programRows() (all []row) {
	for _, s := range shapes {
		near := s.row("near")
		near.ours.Near = true
		all = append(all, near, s.row("far"))
	}
	return all
}

var links = []struct {
	name string
	link link
}{
	{"2ms", link{RoundTrip: 2 * time.Millisecond, BitsPerSecond: 10e9}},
	{"20ms", link{RoundTrip: 20 * time.Millisecond, BitsPerSecond: 10e9}},
	{"200mbit", link{BitsPerSecond: 200e6}},
}

func linkRows() (all []row) {
	for _, s := range shapes {
		if !s.bulk {
			continue
		}
		for _, l := range links {
			r := s.row(l.name)
			r.ours.Link = l.link
			// Where both sides fill the link, ours is behind by its headers.
			if !lessIsBetter(r.unit) {
				r.target = 0.95
			}
			if r.ours.Kind == "transfer" {
				// No batch takes the link more than a fifth of a second.
				r.ours.Width = min(r.ours.Width, l.link.carries(time.Second/5)/r.ours.Size)
			}
			all = append(all, r)
		}
	}
	return all
}
