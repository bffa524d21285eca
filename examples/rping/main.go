// Command rping is a client and server for the protocol of rdma-core's rping, and
// takes its flags. It shows raw connections and RDMA Read and Write.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const usage = `Usage:
  rping -s [-a HOST] [-p PORT] [-S BYTES] [-vVP]
  rping -c  -a HOST  [-p PORT] [-S BYTES] [-C COUNT] [-vV]

Flags:
`

type settings struct {
	server, client, persistent bool
	verbose, validate          bool
	addr                       string
	count                      uint64
	size                       int
	options                    *cli.Options
}

func main() {
	cmdline.Main("rping", func(ctx context.Context, args []string) error {
		s, err := parse(args)
		if err != nil {
			return err
		}
		// Failures are reported where they end a ping.
		s.options.Reactor.Logger = slog.New(slog.DiscardHandler)
		return s.options.Run(ctx, func(r *reactor.Reactor) error {
			if s.server {
				return runServer(ctx, r, s)
			}
			return runClient(ctx, r, s)
		})
	})
}

// parse reads flags as getopt does, so that -Vv and -C10 work.
func parse(args []string) (s settings, err error) {
	flags := pflag.NewFlagSet("rping", pflag.ContinueOnError)
	flags.SortFlags = false
	flags.Usage = func() { fmt.Print(usage, flags.FlagUsages()) }
	flags.BoolVarP(&s.server, "server", "s", false, "be the server")
	flags.BoolVarP(&s.client, "client", "c", false, "be the client")
	host := flags.StringP("address", "a", "", "the server's `HOST` (default: every device, or for a client this machine)")
	port := flags.Uint16P("port", "p", 7174, "the server's `PORT`")
	flags.Uint64VarP(&s.count, "count", "C", 0, "the client pings `COUNT` times (default: until interrupted)")
	flags.FuncP("size", "S", "`BYTES` in a ping (default 64), or the most that a server takes (default 65535)", func(text string) (err error) {
		s.size, err = cmdline.Size(text)
		return err
	})
	flags.BoolVarP(&s.verbose, "verbose", "v", false, "print each ping's text")
	flags.BoolVarP(&s.validate, "validate", "V", false, "check every byte of each ping")
	flags.BoolVarP(&s.persistent, "persistent", "P", false, "serve many clients, until interrupted")
	common := flag.NewFlagSet("", flag.ContinueOnError)
	s.options = cli.AddFlags(common)
	flags.AddGoFlagSet(common)

	// To getopt, -provider would be the port "rovider".
	args = slices.Clone(args)
	for i, arg := range args {
		name, _, _ := strings.Cut(arg, "=")
		name, ok := strings.CutPrefix(name, "-")
		if ok && common.Lookup(name) != nil {
			args[i] = "-" + arg
		}
	}
	err = flags.Parse(args)
	if !flags.Changed("size") {
		s.size = defaultSize
		if s.server {
			s.size = maxSize
		}
	}
	switch {
	case errors.Is(err, pflag.ErrHelp):
		return s, flag.ErrHelp
	case err != nil:
		return s, cmdline.Usagef("%w", err)
	case flags.NArg() > 0:
		return s, cmdline.Usagef("unexpected argument %q", flags.Arg(0))
	case s.server == s.client:
		return s, cmdline.Usagef("give one of -s (server) and -c (client)")
	case s.size < minSize || s.size > maxSize:
		return s, cmdline.Usagef("-S is %d; use %d to %d", s.size, minSize, maxSize)
	}
	_, _, splitErr := net.SplitHostPort(*host)
	if splitErr == nil {
		return s, cmdline.Usagef("-a is %q; give the host alone, and the port with -p", *host)
	}
	s.addr = net.JoinHostPort(strings.Trim(*host, "[] "), strconv.Itoa(int(*port)))
	return s, cmdline.CheckZone(s.addr)
}
