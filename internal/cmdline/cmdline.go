// Package cmdline is what the module's programs share: signals, exit status and
// the parsing of flags.
package cmdline

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

var program = "example"

// Program returns the name that Main was given, which starts every message.
func Program() string { return program }

// Main calls run with the command line, and exits with 0, with 2 after an error
// of Usagef, or with 1 after any other. The first SIGINT or SIGTERM ends run's
// context, and a second ends the process.
func Main(name string, run func(ctx context.Context, args []string) error) {
	program = name
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	err := run(ctx, os.Args[1:])
	if err == nil || errors.Is(err, flag.ErrHelp) {
		return
	}
	Warnf("%v", err)
	if errors.As(err, new(usageError)) {
		Warnf("-h lists the flags")
		os.Exit(2)
	}
	os.Exit(1)
}

// Warnf prints a line on standard error, after the program's name.
func Warnf(format string, args ...any) {
	fmt.Fprintf(os.Stderr, "%s: %s\n", program, fmt.Sprintf(format, args...))
}

type usageError struct{ error }

// Usagef reports a mistake on the command line.
func Usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }
