// Command grpc runs unmodified grpc-go over RDMA, with TCP to fall back on. With
// no arguments it runs two servers and a client. All that is specific to RDMA is
// stream.Listen in server.go and stream.Dial in dialer.go. With -native, the same
// generated code runs on conn/rdmagrpc instead, as native.go shows.
package main

import (
	"context"
	"strings"

	"github.com/rdmareactor/rdmareactor/internal/cmdline"
)

const usage = `Usage:
  grpc [FLAGS]         run two servers and a client, and then take RDMA from one
  grpc server [FLAGS]  serve over RDMA and over TCP
  grpc client [FLAGS]  call the servers in turn, over RDMA where that works

Flags of %q:
`

func main() {
	cmdline.Main("grpc", func(ctx context.Context, args []string) error {
		if len(args) == 0 || strings.HasPrefix(args[0], "-") {
			return runDemo(ctx, args)
		}
		switch strings.ToLower(args[0]) {
		case "server":
			return runServer(ctx, args[1:])
		case "client":
			return runClient(ctx, args[1:])
		}
		return cmdline.Usagef("unknown command %q; use server, client or none", args[0])
	})
}
