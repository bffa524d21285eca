// Command rdmacheck tells whether RDMA works between two hosts, and if it does not,
// what to change. It checks each host, tries what the devices claim with the bytes
// verified, and measures speed beside TCP.
//
//	rdmacheck server -addr HOST:PORT
//	rdmacheck client -addr HOST:PORT [-quick] [-json]
//
// With no arguments it runs both ends on this machine. Build it with -tags ibverbs
// to use the kernel's RDMA devices.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"math"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const usage = `rdmacheck tells whether RDMA works between two hosts, and what to change if not.

Usage:
  rdmacheck server -addr HOST:PORT [FLAGS]  on one host; it also takes the next port, for TCP
  rdmacheck client -addr HOST:PORT [FLAGS]  on the other, with the server's address
  rdmacheck [FLAGS]                         run both ends on this host

The exit status is 0, 1 if a check failed, or 2 for a wrong command line.

Flags of %q:
`

const (
	defaultTimeout         = 10 * time.Second
	minTimeout, maxTimeout = time.Second, 5 * time.Minute
)

// form is a way to run the program.
type form string

const (
	formBoth   form = ""
	formServer form = "server"
	formClient form = "client"
)

// settings are what the command line says.
type settings struct {
	form        form
	reactor     reactor.Config
	addr        hostPort
	source      string
	timeout     time.Duration
	quick, json bool
}

func main() {
	cmdline.Main("rdmacheck", func(ctx context.Context, args []string) error {
		s, err := parse(args)
		if err != nil {
			return err
		}
		if s.form == formServer {
			return runServer(ctx, s)
		}
		rep := newReport(os.Stderr)
		runChecks(ctx, s, rep)
		if s.json {
			return errors.Join(rep.writeJSON(os.Stdout), rep.err())
		}
		return errors.Join(rep.writeText(os.Stdout), rep.err())
	})
}

func parse(args []string) (s settings, err error) {
	if len(args) > 0 && !strings.HasPrefix(args[0], "-") {
		s.form = form(strings.ToLower(args[0]))
		if s.form != formServer && s.form != formClient {
			return s, cmdline.Usagef("unknown command %q; use server, client or none", args[0])
		}
		args = args[1:]
	}
	flags := flag.NewFlagSet(strings.TrimSpace("rdmacheck "+string(s.form)), flag.ContinueOnError)
	flags.Usage = func() {
		fmt.Fprintf(flags.Output(), usage, flags.Name())
		flags.PrintDefaults()
	}
	var addr string
	switch s.form {
	case formServer:
		flags.StringVar(&addr, "addr", "", "listen on `HOST:PORT`; no host means every device, and port 0 a free one")
	case formClient:
		flags.StringVar(&addr, "addr", "", "the server's `HOST:PORT`")
		flags.StringVar(&s.source, "source", "", "dial from this `ADDRESS` or interface, to pick one of several adapters")
	case formBoth:
		flags.StringVar(&addr, "addr", "127.0.0.1:0", "run the server on `HOST:PORT`; the host picks the device")
	}
	flags.Func("provider", "RDMA provider: `any|ibv|iwarp` (default any)", func(name string) (err error) {
		s.reactor.Provider, err = reactor.ProviderNamed(name)
		return err
	})
	class := flags.Int("traffic-class", 0, "mark RDMA's packets with this `CLASS`, which is four times the DSCP value")
	flags.DurationVar(&s.reactor.Spin, "spin", 0, "busy-poll for this `DURATION` after each activity")
	flags.DurationVar(&s.timeout, "timeout", defaultTimeout, "wait this `DURATION` for each answer, and a second more for each MiB")
	if s.form != formServer {
		flags.BoolVar(&s.quick, "quick", false, "try smaller messages and fewer connections, and measure briefly")
		flags.BoolVar(&s.json, "json", false, "print the report as one JSON object")
	}
	err = cmdline.Parse(flags, args)
	given := map[string]bool{}
	flags.Visit(func(f *flag.Flag) { given[f.Name] = true })
	switch {
	case err != nil:
		return s, err
	case addr == "":
		return s, cmdline.Usagef("-addr is missing; give the address of the server's RDMA interface and a port, as in -addr 10.0.0.5:7471")
	case s.timeout < minTimeout || s.timeout > maxTimeout:
		return s, cmdline.Usagef("-timeout is %v; use %v to %v", s.timeout, minTimeout, maxTimeout)
	case s.reactor.Spin < 0:
		return s, cmdline.Usagef("-spin is %v; it cannot be negative", s.reactor.Spin)
	case given["traffic-class"] && (*class < 1 || *class > math.MaxUint8):
		return s, cmdline.Usagef("-traffic-class is %d; use 1 to 255, which is four times the DSCP value", *class)
	}
	s.reactor.TypeOfService = uint8(*class)
	if given["spin"] {
		s.reactor.Spin = cmp.Or(s.reactor.Spin, -1)
	}
	s.reactor, err = s.reactor.WithEnvironment()
	if err != nil {
		return s, err
	}
	s.addr, err = parseHostPort(addr)
	switch {
	case err != nil:
		return s, cmdline.Usagef("-addr: %w", err)
	case s.addr.port == 0 && s.form == formClient:
		return s, cmdline.Usagef("-addr: port 0 cannot be reached; use the port that the server prints")
	}
	return s, nil
}

// hostPort is the address of a server's RDMA listener.
type hostPort struct {
	host string
	port uint16
}

func parseHostPort(text string) (hostPort, error) {
	host, portText, splitErr := net.SplitHostPort(strings.TrimSpace(text))
	port, err := strconv.ParseUint(portText, 10, 16)
	switch {
	case splitErr != nil || err != nil:
		return hostPort{}, fmt.Errorf("%q is not HOST:PORT, as in 10.0.0.5:7471 or [fd00::5]:7471", text)
	case port == math.MaxUint16:
		return hostPort{}, errors.New("TCP takes the next port, and none follows 65535")
	}
	return hostPort{host, uint16(port)}, nil
}

func (a hostPort) String() string { return net.JoinHostPort(a.host, strconv.Itoa(int(a.port))) }

// tcp is the address of the same server's TCP listener. The ports must differ,
// because iWARP occupies the TCP port that it uses.
func (a hostPort) tcp() hostPort { return hostPort{a.host, a.port + 1} }
