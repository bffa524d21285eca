package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"golang.org/x/term"

	"github.com/rdmareactor/rdmareactor/examples/internal/waterfall"
	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	demoAddr    = "127.0.0.1:0"
	demoTimeout = 10 * time.Second
)

var demoPlan = plan{messages: 1000, size: 64, conns: 1, inflight: 1}

// runDemo runs a server and a client on one reactor, and draws their trace.
func runDemo(ctx context.Context, args []string) error {
	flags, options := cli.NewFlags("echo", usage)
	err := cmdline.Parse(flags, args)
	if err != nil {
		return err
	}
	// The round trips are to show the device.
	options.Reactor.SharedMemory = reactor.SharedMemoryOff
	spans := new(waterfall.Recorder)
	options.Tracing = append(options.Tracing, sdktrace.WithSyncer(spans), sdktrace.WithSampler(sdktrace.AlwaysSample()))

	return options.Run(ctx, func(r *reactor.Reactor) error {
		ln, err := listen(r, demoAddr, 0)
		if err != nil {
			return err
		}
		s := newSession(ctx, r, ln.Addr().String(), demoTimeout)
		defer s.cleanup()
		res, err := runLoad(s, demoPlan)
		if err != nil {
			return err
		}
		info := s.conns[0].Info()
		failure := errors.Join(s.finish(0), drain(ln))
		if failure != nil {
			return failure
		}

		fmt.Printf("provider    %s\n", info.Provider)
		if errors.Is(info.Fallback, verbs.ErrNoDevice) {
			fmt.Println("because     this machine has no RDMA device")
		} else if info.Fallback != nil {
			fmt.Printf("because     %v\n", info.Fallback)
		}
		fmt.Printf("connection  %v → %v on %s (%s)\n\n", info.Local, info.Remote, info.Device, info.Transport)
		colour := term.IsTerminal(int(os.Stdout.Fd())) && os.Getenv("NO_COLOR") == ""
		fmt.Println(waterfall.Text(waterfall.Arrange(spans.Spans()), colour))
		_, err = fmt.Printf("round trip  %s (%d echoes of %d bytes, all verified)\n", res.roundTrip(), res.total(), res.size)
		return err
	})
}
