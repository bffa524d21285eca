package main

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// Limits of the flags. The size is the managed protocol's; the others bound the
// client's memory and keep its counts from overflowing.
const (
	maxSize     = 64 << 20
	maxMessages = 1 << 40
	maxConns    = 1 << 20
	maxInflight = 1 << 24 // over all connections
)

func runClient(ctx context.Context, args []string) error {
	flags, options := cli.NewFlags("echo client", usage)
	var p plan
	flags.Int64Var(&p.messages, "n", 1000, "send `N` messages on each connection")
	flags.IntVar(&p.size, "size", 64, "`BYTES` in a message, up to 64 MiB")
	flags.IntVar(&p.conns, "conns", 1, "open `C` connections")
	flags.IntVar(&p.inflight, "inflight", 1, "keep `K` messages in flight on each connection")
	var (
		addr    = flags.String("addr", defaultAddr, "the server's `HOST:PORT`, or several with commas, of which the first to answer is used")
		timeout = flags.Duration("timeout", 30*time.Second, "give up a dial after `D`")
		hold    = flags.Duration("hold", 0, "keep the connections open and idle for `D` afterwards")
		resume  = flags.Duration("resume", 0, resumeUsage)
		asJSON  = flags.Bool("json", false, "print the result as one JSON object")
		stdin   = flags.Bool("stdin", false, "send standard input through the server to standard output")
	)
	err := cmdline.Parse(flags, args)
	if err != nil {
		return err
	}
	flags.Visit(func(f *flag.Flag) {
		if *stdin && slices.Contains([]string{"n", "size", "conns", "inflight", "json"}, f.Name) {
			err = cmdline.Usagef("-%s does not go with -stdin", f.Name)
		}
	})
	switch {
	case err != nil:
		return err
	case *timeout <= 0:
		return cmdline.Usagef("-timeout is %v; it must be positive", *timeout)
	case *resume < 0:
		return cmdline.Usagef("-resume is %v; it cannot be negative", *resume)
	case *hold < 0:
		return cmdline.Usagef("-hold is %v; it cannot be negative", *hold)
	}
	checkErr := p.check()
	if checkErr != nil {
		return cmdline.Usagef("%w", checkErr)
	}

	// The client reports its first failure itself, rather than one per connection.
	options.Reactor.Logger = slog.New(slog.DiscardHandler)
	return options.Run(ctx, func(r *reactor.Reactor) error {
		s := newSession(ctx, r, *addr, *timeout)
		s.resume = *resume
		defer s.cleanup()
		if *stdin {
			err = pipe(s, os.Stdin, os.Stdout)
		} else {
			err = measure(s, p, *asJSON)
		}
		if err != nil {
			return err
		}
		return s.finish(*hold)
	})
}

func measure(s *session, p plan, asJSON bool) error {
	res, err := runLoad(s, p)
	if err != nil {
		return err
	}
	if asJSON {
		// With one provider the object has only numbers, which its readers may rely on.
		var first conn.Info
		if s.reactor.Provider() == (reactor.Any{}).Name() {
			first = s.conns[0].Info()
		}
		return res.writeJSON(os.Stdout, first)
	}
	return res.writeText(os.Stdout)
}

func (p plan) check() error {
	switch {
	case p.size > maxSize:
		return fmt.Errorf("%w: -size is %d; use at most %d (64 MiB), or -stdin, which splits its input", conn.ErrMessageSize, p.size, maxSize)
	case p.size < 0:
		return fmt.Errorf("-size is %d; use 0 to %d", p.size, maxSize)
	case p.messages < 0 || p.messages > maxMessages:
		return fmt.Errorf("-n is %d; use 0 to %d", p.messages, int64(maxMessages))
	case p.conns < 1 || p.conns > maxConns:
		return fmt.Errorf("-conns is %d; use 1 to %d", p.conns, maxConns)
	case p.inflight < 1 || p.inflight > maxInflight/p.conns:
		return fmt.Errorf("-inflight is %d; with -conns %d use 1 to %d", p.inflight, p.conns, maxInflight/p.conns)
	}
	return nil
}
