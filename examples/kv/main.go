// Command kv is an in-memory key-value server and its client, on conn/rpc. A small
// value travels in its call, and a large one beside it, by RDMA Read and Write. With no
// arguments it runs both. Start reading at protocol.go.
package main

import (
	"context"
	"strings"

	"github.com/rdmareactor/rdmareactor/internal/cmdline"
)

const defaultAddr = "127.0.0.1:7473"

const usage = `Usage:
  kv [FLAGS]                  run a server and a client, and show what they do
  kv server [FLAGS]           keep values in memory
  kv put KEY [VALUE] [FLAGS]  store VALUE, or else standard input
  kv get KEY [FLAGS]          write a value to standard output
  kv delete KEY [FLAGS]       remove a key
  kv stats [FLAGS]            show what the server holds

Flags of %q:
`

func main() {
	cmdline.Main("kv", func(ctx context.Context, args []string) error {
		if len(args) == 0 || strings.HasPrefix(args[0], "-") {
			return runDemo(ctx, args)
		}
		name := strings.ToLower(args[0])
		if name == "server" {
			return runServer(ctx, args[1:])
		}
		c, ok := commands[name]
		if ok {
			return c.run(ctx, name, args[1:])
		}
		return cmdline.Usagef("unknown command %q; use server, put, get, delete, stats or none", args[0])
	})
}
