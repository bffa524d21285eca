// Command mesh is one node of a cluster that needs no list of members. Nodes find
// each other by multicast, keep one connection for each pair, and send their
// updates by datagram while it is down. Start reading at node.go; link.go settles
// whose connection stays when both dial at once.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/debug"
	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const usage = `Usage:
  mesh [FLAGS]  run one node; start several, and they find each other

Flags:
`

func main() { cmdline.Main("mesh", run) }

func run(ctx context.Context, args []string) error {
	flags := flag.NewFlagSet("mesh", flag.ContinueOnError)
	flags.Usage = func() {
		fmt.Fprint(flags.Output(), usage)
		flags.PrintDefaults()
	}
	options := cli.AddFlags(flags)
	debugAddr := flags.String("debug", "", "serve the status page over HTTP on `HOST:PORT`")
	var s settings
	err := s.parse(flags, args)
	if err != nil {
		return err
	}
	return options.Run(ctx, func(r *reactor.Reactor) error {
		if *debugAddr != "" {
			page, err := net.Listen("tcp", *debugAddr)
			if err != nil {
				return fmt.Errorf("-debug: %w", err)
			}
			web := &http.Server{Handler: debug.Handler(r), ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute}
			defer web.Close()
			go func() { _ = web.Serve(page) }()
			fmt.Printf("status page at http://%v/\n", page.Addr())
		}
		n, err := start(ctx, r, s)
		if errors.Is(err, errors.ErrUnsupported) {
			return fmt.Errorf("%w; use a RoCE or InfiniBand address, or -provider iwarp on every node", err)
		} else if err != nil {
			return err
		}
		return serve(ctx, n)
	})
}

// serve gives a node its ticks and prints its log, until ctx ends.
func serve(ctx context.Context, n *node) error {
	fmt.Printf("%v is in group %v, listening on %v\n", n.self, n.everyone, n.self.Addr)
	ticker := time.NewTicker(n.interval)
	defer ticker.Stop()
	for {
		select {
		case line := <-n.log:
			fmt.Println(line)
		case <-ticker.C:
			err := n.reactor.Post(n.tick)
			if err != nil {
				return err
			}
		case <-n.endpoint.Done():
			return n.endpoint.Err()
		case <-ctx.Done():
			return n.stop()
		}
	}
}
