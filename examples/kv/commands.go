package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"time"

	"go.opentelemetry.io/otel"

	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// command is a form of the client. Its first operand is a key, and its second a value.
type command struct {
	operands    string
	least, most int
	do          func(ctx context.Context, c client, key string, value []byte) (output []byte, err error)
}

var commands = map[string]command{
	"put": {"KEY [VALUE]", 1, 2, func(ctx context.Context, c client, key string, value []byte) ([]byte, error) {
		return nil, c.put(ctx, key, value)
	}},
	"get": {"KEY", 1, 1, func(ctx context.Context, c client, key string, _ []byte) ([]byte, error) {
		value, _, err := c.get(ctx, key)
		return value, err
	}},
	"delete": {"KEY", 1, 1, func(ctx context.Context, c client, key string, _ []byte) ([]byte, error) {
		return nil, c.delete(ctx, key)
	}},
	"stats": {"only flags", 0, 0, func(ctx context.Context, c client, _ string, _ []byte) ([]byte, error) {
		s, err := c.stats(ctx)
		return fmt.Appendf(nil, "keys    %d\nbytes   %d\nleases  %d\n", s.Keys, s.Bytes, s.Leases), err
	}},
}

func (cmd command) run(ctx context.Context, name string, args []string) error {
	flags, options := cli.NewFlags("kv "+name, usage)
	addr := flags.String("addr", defaultAddr, "the server's `HOST:PORT`, or several with commas, of which the first to answer is used")
	timeout := flags.Duration("timeout", 30*time.Second, "give up after this `DURATION`, dialling included")
	operands, err := cmdline.ParseMixed(flags, args)
	switch {
	case err != nil:
		return err
	case len(operands) < cmd.least || len(operands) > cmd.most:
		return cmdline.Usagef("%s takes %s, and got %q", name, cmd.operands, operands)
	case *timeout <= 0:
		return cmdline.Usagef("-timeout is %v; use a positive duration", *timeout)
	}
	key, value, err := cmd.input(ctx, operands)
	if err != nil {
		return err
	}
	return options.Run(ctx, func(r *reactor.Reactor) error {
		ctx, cancel := context.WithTimeout(ctx, *timeout)
		defer cancel()
		// Calls have spans only inside a trace.
		ctx, span := otel.Tracer("kv").Start(ctx, "kv "+name)
		defer span.End()
		c, err := dial(ctx, r, *addr)
		if err != nil {
			return err
		}
		output, err := cmd.do(ctx, c, key, value)
		if err == nil {
			_, err = os.Stdout.Write(output)
		}
		if err != nil {
			// Run drains only after a success, and the server should see a clean close anyway.
			_ = r.Drain(ctx)
		}
		return err
	})
}

func (cmd command) input(ctx context.Context, operands []string) (key string, value []byte, err error) {
	if len(operands) == 0 {
		return "", nil, nil
	}
	err = checkKey(operands[0])
	if err != nil {
		return "", nil, cmdline.Usagef("%w", err)
	}
	if len(operands) == 2 {
		value = []byte(operands[1])
	} else if cmd.most == 2 {
		value, err = readValue(ctx)
	}
	return operands[0], value, err
}

// readValue reads aside, so that a signal need not wait for the input to end.
func readValue(ctx context.Context) ([]byte, error) {
	var value []byte
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = io.ReadAll(io.LimitReader(os.Stdin, maxValue+1))
		done <- err
	}()
	select {
	case err := <-done:
		if len(value) > maxValue {
			err = fmt.Errorf("a value has up to %d MiB, and standard input has more", maxValue>>20)
		}
		return value, err
	case <-ctx.Done():
		return nil, fmt.Errorf("reading standard input: %w", context.Cause(ctx))
	}
}
