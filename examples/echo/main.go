// Command echo is an RDMA echo server and its client. With no arguments it runs
// both, and shows what a connection goes through. Start reading at server.go.
package main

import (
	"context"
	"strings"

	"github.com/rdmareactor/rdmareactor/internal/cmdline"
)

const (
	defaultAddr = "127.0.0.1:7471"
	resumeUsage = "wait out a broken link for up to `D`, if the peer has this flag too"
)

const usage = `Usage:
  echo [FLAGS]         run a server and a client, and show their trace
  echo server [FLAGS]  send every message back
  echo client [FLAGS]  send messages or standard input, and check the echoes

Flags of %q:
`

func main() {
	cmdline.Main("echo", func(ctx context.Context, args []string) error {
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
