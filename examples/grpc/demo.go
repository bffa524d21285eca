package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"

	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// runDemo runs two servers and a client on one reactor.
func runDemo(ctx context.Context, args []string) error {
	flags, options := cli.NewFlags("grpc", usage)
	host := flags.String("host", "127.0.0.1", "run the servers at this local `ADDRESS`; with -provider ibv, give a device's")
	var p plan
	err := p.parse(flags, args)
	if err != nil {
		return err
	}
	options.Reactor, err = options.Reactor.WithEnvironment()
	if err != nil {
		return err
	}
	if options.Reactor.Provider == nil {
		// The demo needs to reach only itself, which not every device can.
		options.Reactor.Provider = iwarp.Provider{}
	}
	anyPort := net.JoinHostPort(strings.Trim(*host, "[] "), "0")
	return options.Run(ctx, func(r *reactor.Reactor) (err error) {
		var last *server
		for i := range 2 {
			s, startErr := startServer(r, endpoint{anyPort, anyPort}, p.native)
			if startErr != nil {
				return startErr
			}
			defer func() { err = errors.Join(err, s.stop()) }()
			fmt.Printf("server %d: RDMA (%s) at %s, TCP at %s\n", i+1, r.Provider(), s.at.rdma, s.at.tcp)
			p.servers, last = append(p.servers, s.at), s
		}

		fmt.Println("\nA client spreads its calls over them.")
		err = p.run(ctx, r)
		if err != nil {
			return err
		}
		if p.native {
			fmt.Println("\nA stock gRPC client calls the same services.")
			return p.run(ctx, nil)
		}
		fmt.Println("\nServer 2 stops listening for RDMA, and another client calls.")
		err = last.rdma.(io.Closer).Close()
		if err != nil {
			return err
		}
		return p.run(ctx, r)
	})
}
