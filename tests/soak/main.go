//go:build linux

// Soak runs two processes in a network namespace of their own, with every feature on.
// Each serves the other's connections, streams, calls and transfers. One of them is
// killed or drained, and restarted, every few seconds. Now and then the link between them is
// cut, or made so slow that it delays and drops packets.
//
// It fails unless it ends with every client reconnected, nothing corrupt, repeated or
// out of order, and the surviving process's memory, mappings, descriptors and goroutines
// where they stood after warming up. It needs iproute2, and root or user namespaces.
//
//	go run ./tests/soak [-duration 10m] [-clients 1000] [-seed 1]
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/tests/internal/badlink"
)

const (
	longestRun  = 24 * time.Hour
	mostClients = 10_000
	// patience bounds each wait for the peer or the clients.
	patience = time.Minute
	// The peer lives for up to longestLife before and after a cut, and is dead for up
	// to longestDeath.
	longestLife  = 6 * time.Second
	longestDeath = time.Second
	longestCut   = 3 * time.Second
	// checkpoints is how often the figures are taken. The first ends the warm-up.
	checkpoints = 5
)

func main() {
	duration := flag.Duration("duration", 10*time.Minute, "how long to keep killing the peer")
	count := flag.Int("clients", 1000, "number of connections in each direction")
	seed := flag.Uint64("seed", 1, "seed of the peer's lifetimes and the cuts")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	var err error
	r := role(os.Getenv(roleVariable))
	switch {
	case flag.NArg() > 0:
		err = fmt.Errorf("unexpected argument %q; see -help", flag.Arg(0))
	case *duration <= 0 || *duration > longestRun:
		err = fmt.Errorf("-duration must be above zero and at most %v", longestRun)
	case *count < 1 || *count > mostClients:
		err = fmt.Errorf("-clients must be from 1 to %d", mostClients)
	case r == "":
		err = runInNamespace(ctx)
	case r == survivor:
		err = soak(ctx, *duration, *count, rand.New(rand.NewPCG(*seed, 0)))
	case r == fabric:
		err = beFabric()
	default:
		err = bePeer(r, *count)
	}
	stop()
	if err != nil {
		fail(err)
	}
}

func fail(err error) {
	fmt.Fprintln(os.Stderr, "soak: FAIL:", err)
	os.Exit(1)
}

// beFabric runs until its input ends, so that it cannot outlive its parent.
func beFabric() error {
	_, err := badlink.New(0, badlink.Conditions{}).Switch(switchAddr)
	if err != nil {
		return err
	}
	fmt.Println("listening")
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

// bePeer does likewise, or drains at the first byte of its input.
func bePeer(r role, count int) error {
	n, err := startNode(peerPorts)
	if err == nil && r == busyPeer {
		err = n.startClients(peerPorts, survivorPorts, count)
	}
	if err != nil {
		return err
	}
	fmt.Println("listening")
	_, err = os.Stdin.Read(make([]byte, 1))
	if err == nil {
		n.drain()
	}
	return nil
}

func soak(ctx context.Context, duration time.Duration, count int, random *rand.Rand) error {
	err := run("ip", "link", "set", "lo", "up")
	if err != nil {
		return err
	}
	var switchProcess peer
	err = switchProcess.start(fabric)
	if err != nil {
		return err
	}
	defer switchProcess.input.Close()
	n, err := startNode(survivorPorts)
	if err != nil {
		return err
	}
	err = n.startClients(survivorPorts, peerPorts, count)
	if err != nil {
		return err
	}

	var (
		p     peer
		taken []figures
	)
	began := time.Now()
	fmt.Println(heading)
	for i := 1; i <= checkpoints; i++ {
		until := began.Add(duration * time.Duration(i) / checkpoints)
		for more := true; more; more = time.Now().Before(until) {
			err := p.liveAndDie(ctx, random)
			if err != nil {
				return err
			}
		}
		err := p.start(quietPeer)
		if err != nil {
			return err
		}
		f, err := measure(ctx, n)
		failure := errors.Join(err, p.kill())
		if failure != nil {
			return failure
		}
		fmt.Println(f.row(time.Since(began), &p))
		taken = append(taken, f)
	}
	failure := errors.Join(n.exchanges.unused(), n.features.unused(), taken[len(taken)-1].growthSince(taken[0]), n.shutdown(ctx))
	if failure != nil {
		return failure
	}
	fmt.Printf("ok: all %d clients came back; nothing was corrupt, repeated or out of order\n", count)
	return nil
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
