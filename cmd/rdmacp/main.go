//go:build linux

// Command rdmacp copies files between hosts over all the links that join them, on
// conn/transfer. Start reading at protocol.go.
package main

import (
	"context"
	"flag"
	"fmt"
	"strings"

	"github.com/rdmareactor/rdmareactor/internal/cmdline"
)

const defaultAddr = "127.0.0.1:7475"

const forms = `Usage:
  rdmacp serve [-addr HOST:PORT[,HOST:PORT...]] FILE...  offer files under their base names
  rdmacp get [-addr HOST:PORT[,HOST:PORT...]] NAME OUT   copy one, over every address
`

const usage = forms + "\nFlags of %q:\n"

func main() {
	cmdline.Main("rdmacp", func(ctx context.Context, args []string) error {
		if len(args) == 0 {
			return cmdline.Usagef("use serve or get")
		}
		switch strings.ToLower(args[0]) {
		case "serve":
			return runServe(ctx, args[1:])
		case "get":
			return runGet(ctx, args[1:])
		case "-h", "-help", "--help", "help":
			fmt.Print(forms, "\nEach lists its flags after -h.\n")
			return nil
		}
		return cmdline.Usagef("unknown command %q; use serve or get", args[0])
	})
}

// addressList is a flag of addresses with commas between them. It may be repeated.
type addressList []string

func (l *addressList) String() string { return strings.Join(*l, ",") }

func (l *addressList) Set(text string) error {
	for addr := range strings.SplitSeq(text, ",") {
		*l = append(*l, strings.TrimSpace(addr))
	}
	return nil
}

func (l addressList) orDefault() []string {
	if len(l) == 0 {
		return []string{defaultAddr}
	}
	return l
}

// parse takes flags from anywhere before "--", and returns the other arguments. Every
// flag of this program has a value.
func parse(flags *flag.FlagSet, args []string) (operands []string, err error) {
	var options []string
	for i := 0; i < len(args); i++ {
		switch arg := args[i]; {
		case arg == "--":
			return append(operands, args[i+1:]...), cmdline.Parse(flags, options)
		case !strings.HasPrefix(arg, "-") || arg == "-":
			operands = append(operands, arg)
		case strings.Contains(arg, "=") || i+1 == len(args):
			options = append(options, arg)
		default:
			options, i = append(options, arg, args[i+1]), i+1
		}
	}
	return operands, cmdline.Parse(flags, options)
}
