//go:build linux

// Soak keeps many reconnecting clients busy against an echo server on loopback,
// and kills and restarts the server's process every few seconds. It fails unless
// it ends with every client reconnected, no message corrupt, repeated or out of
// order, and memory, descriptors and goroutines where they stood after warming up.
//
//	go run ./tests/soak [-duration 10m] [-clients 1000] [-seed 1]
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/signal"
	"syscall"
	"time"
)

const (
	longestRun  = 24 * time.Hour
	mostClients = 10_000
	// patience bounds each wait for the server or the clients.
	patience = time.Minute
	// The server lives for up to longestLife, and is dead for up to longestDeath.
	longestLife  = 6 * time.Second
	longestDeath = time.Second
	// checkpoints is how often the figures are taken. The first ends the warm-up.
	checkpoints = 5
)

func main() {
	duration := flag.Duration("duration", 10*time.Minute, "how long to keep killing the server")
	count := flag.Int("clients", 1000, "number of connections")
	seed := flag.Uint64("seed", 1, "seed of the server's lifetimes")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	var err error
	switch addr := os.Getenv(serverVariable); {
	case addr != "":
		err = serve(addr)
	case flag.NArg() > 0:
		err = fmt.Errorf("unexpected argument %q; see -help", flag.Arg(0))
	case *duration <= 0 || *duration > longestRun:
		err = fmt.Errorf("-duration must be above zero and at most %v", longestRun)
	case *count < 1 || *count > mostClients:
		err = fmt.Errorf("-clients must be from 1 to %d", mostClients)
	default:
		err = soak(ctx, *duration, *count, rand.New(rand.NewPCG(*seed, 0)))
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "soak: FAIL:", err)
		os.Exit(1)
	}
}

func soak(ctx context.Context, duration time.Duration, count int, random *rand.Rand) error {
	srv, err := newServer()
	if err != nil {
		return err
	}
	defer srv.close()
	if err := srv.start(); err != nil {
		return err
	}
	clients, err := startClients(srv.addr, count)
	if err != nil {
		return err
	}
	defer clients.reactor.Close()

	began := time.Now()
	var taken []figures
	fmt.Println(heading)
	for n := 1; n <= checkpoints; n++ {
		until := began.Add(duration * time.Duration(n) / checkpoints)
		for more := true; more; more = time.Now().Before(until) {
			if err := errors.Join(restart(ctx, srv, random), clients.verdict()); err != nil {
				return err
			}
		}
		f, err := measure(ctx, clients)
		if err != nil {
			return err
		}
		fmt.Println(f.row(time.Since(began), srv.kills))
		taken = append(taken, f)
	}
	if err := errors.Join(clients.verdict(), taken[len(taken)-1].growthSince(taken[0])); err != nil {
		return err
	}
	fmt.Printf("ok: all %d clients are connected; no message was corrupt, repeated or out of order\n", count)
	return clients.reactor.Shutdown(ctx)
}

// restart's short lifetimes end while the clients are still connecting.
func restart(ctx context.Context, srv *server, random *rand.Rand) error {
	if err := sleep(ctx, time.Duration(random.Int64N(int64(longestLife)))); err != nil {
		return err
	}
	if err := srv.kill(); err != nil {
		return err
	}
	if err := sleep(ctx, time.Duration(random.Int64N(int64(longestDeath)))); err != nil {
		return err
	}
	return srv.start()
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
