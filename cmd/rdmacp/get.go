//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"path"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/internal/cmdline"
)

// download is one run of "get".
type download struct {
	*remote
	name    string
	entries manifest
	meter   *meter
	// report takes the summary, and resumable means that a failure leaves something to continue.
	report    io.Writer
	resumable bool
}

func runGet(ctx context.Context, args []string) error {
	flags := newClientFlags("rdmacp get")
	operands, err := cmdline.ParseMixed(flags.FlagSet, args)
	switch {
	case err != nil:
		return err
	case len(operands) != 2 || operands[0] == "" || operands[1] == "":
		return cmdline.Usagef("give the NAME at the server, and the path OUT to write or - for standard output")
	case path.IsAbs(operands[0]):
		return cmdline.Usagef("%q is a path at the server, which offers its files under their base names; rdmacp ls lists them", operands[0])
	}
	d := &download{name: path.Clean(operands[0]), report: os.Stdout}
	err = flags.run(ctx, func(r *remote) error {
		d.remote = r
		return d.run(ctx, operands[1])
	})
	if err != nil && d.resumable {
		return fmt.Errorf("%w; the same command continues the copy", err)
	}
	return err
}

func (d *download) run(ctx context.Context, out string) (err error) {
	d.entries, err = d.manifest(ctx, verbTree, d.name)
	if err == nil {
		err = d.entries.check()
	}
	if err != nil {
		return err
	}
	top := &d.entries[0]
	switch {
	case top.is(unix.S_IFDIR) && out == "-":
		return cmdline.Usagef("%s is a folder, which cannot go to standard output; name a path, or ./- for a folder called -", d.name)
	case !top.is(unix.S_IFDIR) && !top.hasContent():
		return errDamaged
	}
	out, err = d.destination(out)
	if err != nil {
		return err
	}
	d.meter = newMeter(d.client)
	defer d.meter.stop()
	if top.is(unix.S_IFDIR) {
		return d.copyTree(ctx, out)
	}
	return d.copyFile(ctx, out)
}

// destination puts the copy inside OUT if that can only be a folder. A folder that merely
// exists is the copy of a tree itself, so that the same command always does the same.
func (d *download) destination(out string) (string, error) {
	last := out[strings.LastIndexByte(out, '/')+1:]
	info, err := os.Stat(out)
	inside := last == "" || last == "." || last == ".." || (err == nil && info.IsDir() && !d.entries[0].is(unix.S_IFDIR))
	if out == "-" || !inside {
		return out, nil
	}
	if path.Base(d.name) == ".." {
		return "", errors.New(`the copy cannot be called ".."`)
	}
	// Join would shorten a "link/.." to something else.
	return strings.TrimSuffix(out, "/") + "/" + filepath.Base(d.name), os.MkdirAll(out, 0o777)
}

// data fetches pieces, whose total is known to the meter.
func (d *download) data(ctx context.Context, pieces iter.Seq[piece], handle, inOrder func(context.Context, []result) error) error {
	return fetch{remote: d.remote, verb: verbData, wait: d.meter.wait, handle: handle, inOrder: inOrder}.run(ctx, pieces)
}

func filter(pieces iter.Seq[piece], keep func(piece) bool) iter.Seq[piece] {
	return func(yield func(piece) bool) {
		for p := range pieces {
			if keep(p) && !yield(p) {
				return
			}
		}
	}
}
