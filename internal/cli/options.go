// Package cli gives the programs their common flags, reactor and telemetry.
package cli

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// shutdownLimit bounds the wait for the reactor to drain, and then the wait for it
// to release everything.
const shutdownLimit = 10 * time.Second

// Options say how to make a reactor and where its telemetry goes.
type Options struct {
	// Reactor has its Provider and Spin set by the flags. Inside Run, a further
	// reactor made from it shares the telemetry.
	Reactor reactor.Config
	// Confirmed means that the program learns by itself whether its work has arrived, so
	// that Run need not drain.
	Confirmed bool
	// TraceFile receives every sampled span as JSON. Empty means no file.
	TraceFile string
	// Tracing is added to the options of the SDK's tracer provider.
	Tracing []sdktrace.TracerProviderOption
}

// NewFlags returns the flags of one form of a program, with those of AddFlags.
// The usage is a format that takes the form's name.
func NewFlags(form, usage string) (*flag.FlagSet, *Options) {
	flags := flag.NewFlagSet(form, flag.ContinueOnError)
	flags.Usage = func() {
		fmt.Fprintf(flags.Output(), usage, form)
		flags.PrintDefaults()
	}
	return flags, AddFlags(flags)
}

// AddFlags defines -provider, -spin and -trace.
func AddFlags(flags *flag.FlagSet) *Options {
	o := new(Options)
	o.Reactor.Logger = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
	flags.Func("provider", "RDMA provider: `any|ibv|iwarp` (default any)", func(name string) (err error) {
		o.Reactor.Provider, err = reactor.ProviderNamed(name)
		return err
	})
	flags.Func("spin", "busy-poll for this `DURATION` after each activity (default 0)", func(text string) (err error) {
		o.Reactor.Spin, err = time.ParseDuration(text)
		if err != nil || o.Reactor.Spin < 0 {
			return errors.New("want a duration of 0 or more, such as 50us")
		}
		// Zero would leave it to RDMAREACTOR_SPIN.
		o.Reactor.Spin = cmp.Or(o.Reactor.Spin, -1)
		return nil
	})
	flags.StringVar(&o.TraceFile, "trace", "", "write spans to this `FILE` as JSON")
	return o
}

// Run sets up otel's global providers and a reactor, and calls work. If work
// succeeds, Run drains the reactor, and fails if what was sent last is lost. Then it
// shuts the reactor down and flushes the telemetry, in that order so that the last
// spans are kept. Each step has a time limit.
func (o *Options) Run(ctx context.Context, work func(*reactor.Reactor) error) (err error) {
	flush, err := o.startTelemetry(ctx)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, flush()) }()

	r, err := reactor.New(o.Reactor)
	if err != nil {
		return err
	}
	err = work(r)
	if err == nil && !o.Confirmed {
		err = drain(ctx, r)
	}
	limit, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownLimit)
	defer cancel()
	stuck := r.Shutdown(limit)
	if stuck != nil {
		err = errors.Join(err, fmt.Errorf("shutting down the reactor: %w", stuck))
	}
	return err
}

func drain(ctx context.Context, r *reactor.Reactor) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownLimit)
	defer cancel()
	err := r.Drain(ctx)
	if err != nil {
		return fmt.Errorf("not every connection closed cleanly: %w", err)
	}
	return nil
}

// WarnOfFallback says why a connection does not use RDMA, for a program that has
// switched the reactor's log off.
func WarnOfFallback(info conn.Info) {
	if info.Fallback != nil && !errors.Is(info.Fallback, verbs.ErrNoDevice) {
		cmdline.Warnf("fell back to %s from %v", info.Provider, info.Fallback)
	}
}
