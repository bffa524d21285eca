// Command devices lists this machine's RDMA devices and says what keeps them from
// being used. With -to it shows the route to a peer instead.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/internal/hostcheck"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func main() { cmdline.Main("devices", run) }

func run(ctx context.Context, args []string) error {
	flags := flag.NewFlagSet("devices", flag.ContinueOnError)
	options := cli.AddFlags(flags)
	to := flags.String("to", "", "show the route to `HOST:PORT`, without connecting")
	timeout := flags.Duration("timeout", 10*time.Second, "give up finding the route after `D`")
	err := cmdline.Parse(flags, args)
	if err != nil {
		return err
	}
	if *timeout <= 0 {
		return cmdline.Usagef("-timeout is %v; it must be positive", *timeout)
	}
	if *to != "" {
		return options.Run(ctx, func(r *reactor.Reactor) error { return showRoute(ctx, r, *to, *timeout) })
	}

	cfg, err := options.Reactor.WithEnvironment()
	if err != nil {
		return err
	}
	var host hostcheck.Host
	if cfg.Provider != (iwarp.Provider{}) {
		host = listKernelDevices()
	}
	_, kernelOnly := cfg.Provider.(ibv.Provider)
	if !kernelOnly {
		embedded := *options
		embedded.Reactor.Provider = iwarp.Provider{}
		err := embedded.Run(ctx, func(r *reactor.Reactor) error { return listEmbedded(ctx, r) })
		if err != nil {
			return err
		}
	}
	// The exit status tells whether a program with the same -provider would start.
	r, err := reactor.New(options.Reactor)
	if err != nil {
		return fmt.Errorf("RDMA is not usable: %w", host.Explain(err))
	}
	fmt.Printf("Programs will use the provider %s.\n", r.Provider())
	return r.Shutdown(ctx)
}

func listKernelDevices() hostcheck.Host {
	fmt.Print("Provider ibv: the kernel's devices\n\n")
	// This needs no reactor, which would not start with every port down.
	host := hostcheck.Inspect()
	for _, d := range host.Devices {
		describe(os.Stdout, d)
	}
	if !errors.Is(host.Err, verbs.ErrNoDevice) {
		fmt.Printf("  locked memory  %s\n\n", hostcheck.Size(host.LockedMemory))
	}
	for _, problem := range hostcheck.Problems(host.Findings()) {
		fmt.Printf("  ! %v\n\n", problem)
	}
	return host
}

func listEmbedded(ctx context.Context, r *reactor.Reactor) error {
	fmt.Print("Provider iwarp: embedded, over TCP; reaches iWARP peers only\n\n")
	devices, err := r.Devices(ctx)
	for _, d := range devices {
		describe(os.Stdout, d)
	}
	return err
}
