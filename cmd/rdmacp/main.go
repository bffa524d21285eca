//go:build linux

// Command rdmacp copies files and folders between hosts over all the links that join
// them, on conn/transfer. Start reading at protocol.go.
package main

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/rdmareactor/rdmareactor/internal/cmdline"
)

const forms = `Usage:
  rdmacp serve [FLAGS] PATH...  offer files and folders under their base names
  rdmacp get [FLAGS] NAME OUT   copy a file or a folder, over every address
  rdmacp ls [FLAGS] [NAME]      list what is served
`

const usage = forms + "\nFlags of %q:\n"

func main() {
	cmdline.Main("rdmacp", func(ctx context.Context, args []string) error {
		if len(args) == 0 {
			return cmdline.Usagef("use serve, get or ls")
		}
		switch strings.ToLower(args[0]) {
		case "serve":
			return runServe(ctx, args[1:])
		case "get":
			return runGet(ctx, args[1:])
		case "ls":
			return runList(ctx, args[1:])
		case "-h", "-help", "--help", "help":
			fmt.Print(forms, "\nEach lists its flags after -h.\n")
			return nil
		}
		return cmdline.Usagef("unknown command %q; use serve, get or ls", args[0])
	})
}

// printable quotes a name or a peer's text if a terminal would not show it as it is.
func printable(text string) string {
	if utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return text
	}
	return strconv.Quote(text)
}
