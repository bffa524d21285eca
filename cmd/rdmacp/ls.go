//go:build linux

package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/internal/cmdline"
)

var typeLetters = map[uint32]string{
	unix.S_IFREG: "-", unix.S_IFDIR: "d", unix.S_IFLNK: "l", unix.S_IFIFO: "p", unix.S_IFSOCK: "s", unix.S_IFBLK: "b", unix.S_IFCHR: "c",
}

func runList(ctx context.Context, args []string) error {
	flags := newClientFlags("rdmacp ls")
	operands, err := cmdline.ParseMixed(flags.FlagSet, args)
	if err != nil {
		return err
	}
	if len(operands) > 1 {
		return cmdline.Usagef("give one NAME, or none for all that is served")
	}
	var all manifest
	err = flags.run(ctx, func(r *remote) (err error) {
		all, err = r.manifest(ctx, verbList, strings.Join(operands, ""))
		return err
	})
	if err != nil {
		return err
	}
	out := bufio.NewWriter(os.Stdout)
	for _, e := range all {
		if e.Problem != "" {
			cmdline.Warnf("%s: %s", printable(e.Path), printable(e.Problem))
			err = errors.New("the list is incomplete")
		}
		if e.Mode != 0 {
			fmt.Fprintln(out, e.line())
		}
	}
	return errors.Join(err, out.Flush())
}

// line is like that of ls -l.
func (e *entry) line() string {
	mode := typeLetters[e.Mode&unix.S_IFMT] + fs.FileMode(e.Mode).Perm().String()[1:]
	line := fmt.Sprintf("%s %14d %s %s", mode, e.Size, time.Unix(e.Modified.Seconds, 0).Format(time.DateTime), printable(e.Path))
	if e.is(unix.S_IFLNK) {
		line += " -> " + printable(e.Target)
	}
	return line
}
