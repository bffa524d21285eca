//go:build linux && !release

package main

import (
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
)

func init() {
	makeResumable = func(cfg *conn.Config) { cfg.Resume = time.Minute }
	plain := job{Kind: "echo", Size: smallSize, Width: concurrency, Spin: spin}
	resumable := plain
	resumable.Resume = true
	rows = append(rows, row{name: "resume-rate", unit: "messages/s", target: 0.8, peerName: "the same without resuming", unreleased: true, ours: resumable, peer: pair(plain)})
}
