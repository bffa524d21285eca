//go:build linux

package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const (
	// The links fill some chunks while the oldest is written to disk.
	chunkSize = 2 << 20
	chunks    = 16
	// recheckLimit bounds the question, after a failure, whether the source has changed.
	recheckLimit = 5 * time.Second
)

var (
	errSourceChanged = errors.New("the source was changed or truncated during the copy")
	errChecksum      = errors.New("the copy's checksum differs from the source's")
)

// download is one run of "get".
type download struct {
	client  *transfer.Client
	name    string
	out     *output
	version version
	// copying is the time spent on the file's bytes, and carried is each link's share.
	copying time.Duration
	carried map[int]int64
}

func runGet(ctx context.Context, args []string) error {
	flags, options := cli.NewFlags("rdmacp get", usage)
	var addrs addressList
	flags.Var(&addrs, "addr", "the server's addresses, a list of `HOST:PORT` (default "+defaultAddr+")")
	timeout := flags.Duration("timeout", 10*time.Second, "give up after this `DURATION` without a link")
	operands, err := parse(flags, args)
	switch {
	case err != nil:
		return err
	case len(operands) != 2 || operands[1] == "":
		return cmdline.Usagef("give the file's NAME at the server, and the path OUT to write")
	case operands[0] == "" || strings.Contains(operands[0], "/"):
		return cmdline.Usagef("%q is not a base name; a server offers its files without their folders", operands[0])
	case *timeout <= 0:
		return cmdline.Usagef("-timeout is %v; use a positive duration", *timeout)
	}
	d := download{name: operands[0], carried: map[int]int64{}}
	if d.out, err = openOutput(operands[1], d.name); err != nil {
		return err
	}
	err = options.Run(ctx, func(r *reactor.Reactor) (err error) {
		dialling, cancel := context.WithTimeout(ctx, *timeout)
		defer cancel()
		if d.client, err = transfer.Dial(dialling, r, addrs.orDefault(), transfer.ClientConfig{OutageTimeout: *timeout}); err != nil {
			return err
		}
		defer d.client.Close()
		return d.run(ctx)
	})
	if ctx.Err() != nil && err != nil {
		err = errors.New("interrupted")
	}
	if d.out.close(errors.Is(err, errSourceChanged) || errors.Is(err, errChecksum)) && err != nil {
		err = fmt.Errorf("%w; the same command continues from %s", err, d.out.part.Name())
	}
	return err
}

func (d *download) run(ctx context.Context) error {
	if err := d.readSmall(ctx, d.name, d.version[:]); errors.Is(err, transfer.ErrNotFound) {
		return fmt.Errorf("the server has no file %q", d.name)
	} else if err != nil {
		return err
	}
	if err := d.fetch(ctx); err != nil {
		return d.explain(ctx, err)
	}
	if err := d.out.commit(); err != nil {
		return err
	}
	printLinks(d.client.Links(), d.carried, d.copying)
	fmt.Printf("%x  %s\n", d.out.sum.Sum(nil), d.out.path)
	return nil
}

func (d *download) fetch(ctx context.Context) error {
	data, err := d.client.Open(ctx, d.version.region(d.name, dataPart))
	if err != nil {
		return err
	}
	if err := d.out.resume(ctx, d.version, data.Size()); err != nil {
		return err
	}
	resumed := d.out.size > 0
	if resumed {
		note(fmt.Sprintf("resuming after %d of %d bytes", d.out.size, data.Size()))
	}
	if err = d.copyAndVerify(ctx, data); !resumed || !errors.Is(err, errChecksum) {
		return err
	}
	note("the interrupted copy was damaged; starting again")
	if err := d.out.restart(d.version); err != nil {
		return err
	}
	return d.copyAndVerify(ctx, data)
}

func (d *download) copyAndVerify(ctx context.Context, data *transfer.Remote) error {
	if err := d.copyRest(ctx, data); err != nil {
		return err
	}
	want := make([]byte, sha256.Size)
	if err := d.readSmall(ctx, d.version.region(d.name, checksumPart), want); err != nil {
		return err
	}
	if !bytes.Equal(d.out.sum.Sum(nil), want) {
		return errChecksum
	}
	return nil
}

// copyRest reads into a ring of chunks, and appends each in its turn.
func (d *download) copyRest(ctx context.Context, data *transfer.Remote) error {
	first, size := d.out.size, data.Size()
	if first == size {
		return nil
	}
	// With no remote right the ring is safe from every peer. An iWARP adapter cannot
	// Read into such memory, and so uses messages.
	ring, err := conn.Register(make([]byte, min(size-first, chunks*chunkSize)), conn.LocalWrite)
	if err != nil {
		return err
	}
	defer ring.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	chunkAt := func(offset int) transfer.Range {
		return transfer.Range{Local: (offset - first) % (chunks * chunkSize), Remote: offset, Length: min(chunkSize, size-offset)}
	}
	bar, before := newProgress(first, size), d.client.Links()
	defer func() {
		d.copying += bar.finish()
		for i, l := range d.client.Links() {
			d.carried[i] += l.BytesRead - before[i].BytesRead
		}
	}()
	var reads []*transfer.Transfer
	for next := first; d.out.size < size; reads = reads[1:] {
		for ; next < size && len(reads) < chunks; next += chunkSize {
			reads = append(reads, data.Read(ctx, transfer.Batch{Local: ring, Ranges: []transfer.Range{chunkAt(next)}}))
		}
		if err := bar.wait(d.out.size, reads); err != nil {
			return err
		}
		oldest := chunkAt(d.out.size)
		if err := d.out.append(ring.Bytes()[oldest.Local:][:oldest.Length]); err != nil {
			return err
		}
	}
	return nil
}

func (d *download) readSmall(ctx context.Context, region string, into []byte) error {
	remote, err := d.client.Open(ctx, region)
	if err != nil {
		return err
	}
	defer remote.Close()
	if remote.Size() != len(into) {
		return fmt.Errorf("%q has %d bytes, not %d; is the server rdmacp?", region, remote.Size(), len(into))
	}
	local, err := conn.Register(into, conn.LocalWrite)
	if err != nil {
		return err
	}
	defer local.Close()
	return remote.Read(ctx, transfer.Batch{Local: local, Ranges: []transfer.Range{{Length: len(into)}}}).Wait()
}

// explain asks the server whether a failure came from a change of the file.
func (d *download) explain(ctx context.Context, failure error) error {
	if errors.Is(failure, transfer.ErrNoLink) {
		return failure
	}
	ctx, cancel := context.WithTimeout(ctx, recheckLimit)
	defer cancel()
	var now version
	switch err := d.readSmall(ctx, d.name, now[:]); {
	case err == nil && now != d.version:
		return errSourceChanged
	case err != nil && errors.Is(failure, transfer.ErrWithdrawn):
		return fmt.Errorf("the server has stopped serving %q", d.name)
	}
	return failure
}
