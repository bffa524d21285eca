//go:build linux

package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/release"
)

const (
	// countedMessages make what follows the clock, such as heartbeats, a few in a thousand.
	countedMessages = 30_000
	warmMessages    = 10_000
)

func countRows() (all []row) {
	cases := []struct {
		name string
		job  job
	}{
		{"alone", job{Conns: 1, Width: 1}},
		{"among-64", job{Conns: concurrency, Width: 1}},
		{"batch", job{Conns: 1, Width: concurrency}},
		{"tls", job{Conns: 1, Width: 1, TLS: true}},
		{"resume", job{Conns: 1, Width: 1, Resume: true}},
	}
	for _, c := range cases {
		c.job.Kind, c.job.Size = "count", smallSize
		all = append(all, row{name: "count-qp-" + c.name, unit: instructions, ours: c.job})
		c.job.Rings = true
		all = append(all, row{name: "count-ring-" + c.name, unit: instructions, ours: c.job})
	}
	return all
}

// buildForCounts gives the rows that count a program with symbols, by which callgrind finds
// markCount. One that go run has built has none.
func buildForCounts(ctx context.Context, dir string, chosen []row) error {
	program, needed := filepath.Join(dir, "bench-counts"), false
	for i, r := range chosen {
		if r.unit == instructions {
			chosen[i].ours.program, needed = program, true
		}
	}
	if !needed {
		return nil
	}
	tree, err := release.Current(ctx)
	if err != nil {
		return fmt.Errorf("run this from a checkout: %w", err)
	}
	return build(ctx, tree, program, buildTags())
}

// countInstructions runs driveCount under callgrind.
func (j job) countInstructions(ctx context.Context) (outcome, error) {
	_, err := exec.LookPath("valgrind")
	if err != nil {
		return outcome{}, errors.New("valgrind is not installed; get it with: apt-get install valgrind")
	}
	dir, err := os.MkdirTemp("", "callgrind")
	if err != nil {
		return outcome{}, err
	}
	defer os.RemoveAll(dir)
	file := filepath.Join(cmp.Or(os.Getenv(profileVariable), dir), filepath.Base(dir))
	j.Addr = "nowhere"
	cmd := j.command(ctx, "valgrind", "--tool=callgrind", "--fair-sched=yes", "--separate-threads=yes",
		"--callgrind-out-file="+file, "--dump-before=main.markCount")
	// Callgrind cannot follow the signals by which Go preempts and profiles. A second core
	// would add the instructions of a scheduler that looks for work.
	cmd.Env = append(cmd.Env, "GODEBUG=asyncpreemptoff=1", "GOMAXPROCS=1", profileVariable+"=")
	err = cmd.Run()
	if err != nil {
		return outcome{}, failure("run under callgrind", cmd, err)
	}
	// The second dump is of what the loop's thread did between the two marks.
	dumps, err := filepath.Glob(file + ".2-*")
	if len(dumps) != 1 {
		return outcome{}, errors.Join(err, fmt.Errorf("callgrind left the dumps %q, and not just one", dumps))
	}
	dump, err := os.ReadFile(dumps[0])
	if err != nil {
		return outcome{}, err
	}
	_, totals, _ := bytes.Cut(dump, []byte("\ntotals:"))
	var total float64
	_, err = fmt.Sscan(string(totals), &total)
	return outcome{Instructions: total / countedMessages}, err
}

// markCount is where callgrind writes out its counts, and begins again.
//
//go:noinline
func markCount() {}

// counter echoes messages, and marks a stretch of them once all take the path that is wanted.
type counter struct {
	job
	conns    []*conn.Conn
	messages int
	// last is the number of the stretch's last message, or 0 before it has begun.
	last     int
	finished chan struct{}
}

func (k *counter) onPath() bool {
	return !slices.ContainsFunc(k.conns, func(c *conn.Conn) bool { return c.Info().SharedMemory != k.Rings })
}

func (k *counter) echo(c *conn.Conn, m conn.Message) {
	k.messages++
	switch {
	case k.last == 0 && k.messages%warmMessages == 0 && k.onPath():
		k.last = k.messages + countedMessages
		markCount()
	case k.messages == k.last:
		markCount()
		close(k.finished)
	}
	if k.last == 0 || k.messages < k.last {
		_ = c.Send(m.Bytes())
	}
}

// driveCount has both ends of its connections on one loop, and a provider without I/O.
func driveCount(j job) (outcome, error) {
	// Pinning gives the loop a thread of its own. The runtime's other threads work by the clock.
	var allowed unix.CPUSet
	err := unix.SchedGetaffinity(0, &allowed)
	if err != nil {
		return outcome{}, err
	}
	cfg := reactor.Config{Provider: new(noIO)}
	for cpu := 0; len(cfg.CPUs) < allowed.Count(); cpu++ {
		if allowed.IsSet(cpu) {
			cfg.CPUs = append(cfg.CPUs, cpu)
		}
	}
	if j.Rings {
		cfg.SharedMemory = reactor.SharedMemoryOn
	}
	r, err := reactor.New(cfg)
	if err != nil {
		return outcome{}, err
	}
	k := &counter{job: j, finished: make(chan struct{})}
	ln, err := conn.Listen(r, j.listenAddr(), j.config(k.echo))
	if err != nil {
		return outcome{}, err
	}
	j.Addr = ln.Addr().String()
	m := newMeter()
	for range j.Conns {
		c, err := j.dial(r, m, nil, k.echo)
		if err != nil {
			return outcome{}, err
		}
		k.conns = append(k.conns, c)
	}
	m.check(r.Post(func() {
		for i := range j.Conns * j.Width {
			m.check(k.conns[i%j.Conns].Send(make([]byte, j.Size)))
		}
	}))
	select {
	case <-k.finished:
		return outcome{}, nil
	case err := <-m.failed:
		return outcome{}, err
	}
}
