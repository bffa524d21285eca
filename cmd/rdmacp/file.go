//go:build linux

package main

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// maxSymlinks is how many the kernel follows.
const maxSymlinks = 40

var errChecksum = errors.New("the copy's SHA-256 differs from the source's, which may have been changed meanwhile")

// fileCopy is the download of one file, whose SHA-256 is compared with the server's.
type fileCopy struct {
	*download
	entry *entry
	// sum returns the server's, which it works out during the copy.
	sum func() ([]byte, error)
}

func (d *download) copyFile(ctx context.Context, out string) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	c := fileCopy{download: d, entry: &d.entries[0]}
	c.sum = sync.OnceValues(func() (sum []byte, err error) {
		err = d.sums(ctx, slices.Values([]piece{c.whole()}), func(_ context.Context, results []result) error {
			sum = bytes.Clone(results[0].bytes)
			return c.sourceError(results)
		})
		return sum, err
	})
	go func() {
		_, err := c.sum()
		if err != nil {
			fail(err)
		}
	}()
	err := c.writeTo(ctx, out)
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	sum, _ := c.sum()
	d.meter.summarize(d.report)
	_, err = fmt.Fprintf(d.report, "%x  %s\n", sum, out)
	return err
}

func (c fileCopy) whole() piece { return piece{length: c.entry.Size} }

func (c fileCopy) sourceError(results []result) error {
	for _, r := range results {
		if r.err != nil {
			return fmt.Errorf("%s at the server: %w", printable(c.name), r.err)
		}
	}
	return nil
}

func (c fileCopy) writeTo(ctx context.Context, out string) error {
	info, err := os.Stat(out)
	stdout, _ := os.Stdout.Stat()
	switch {
	case out == "-" || os.SameFile(info, stdout):
		c.report = os.Stderr
		return c.stream(ctx, os.Stdout)
	case errors.Is(err, fs.ErrNotExist):
		return c.replace(ctx, out, nil)
	case err != nil:
		return err
	case !info.Mode().IsRegular():
		return c.overwrite(ctx, out)
	}
	current, err := c.isCurrent(ctx, out, info.Size())
	if current || err != nil {
		return err
	}
	var old unix.Stat_t
	err = cmp.Or(unix.Access(out, unix.W_OK), unix.Stat(out, &old))
	if err != nil {
		return &fs.PathError{Op: "write", Path: out, Err: err}
	}
	return c.replace(ctx, out, &old)
}

func (c fileCopy) isCurrent(ctx context.Context, out string, size int64) (bool, error) {
	file, err := os.Open(out)
	if err != nil {
		// A file that cannot be read may still be written.
		return false, nil
	}
	defer file.Close()
	ours := make([]byte, sha256.Size)
	if size != c.entry.Size || sumOf(ctx, ours, file, c.whole()) != nil {
		return false, nil
	}
	theirs, err := c.sum()
	return bytes.Equal(ours, theirs), err
}

// followLinks returns the path that out leads to, whether or not that exists.
func followLinks(out string) string {
	for range maxSymlinks {
		target, err := os.Readlink(out)
		if err != nil {
			break
		}
		if !filepath.IsAbs(target) {
			target = out[:strings.LastIndexByte(out, '/')+1] + target
		}
		out = target
	}
	return out
}

// replace writes a part, and renames it. Where that cannot take the place of an old file
// for all who use it, the old file is overwritten, as by cp.
func (c fileCopy) replace(ctx context.Context, out string, old *unix.Stat_t) error {
	parent, name := filepath.Split(followLinks(out))
	parent = cmp.Or(parent, ".")
	if isPartName(name) {
		return fmt.Errorf("%s has the form of the name of an unfinished copy; choose another", out)
	}
	if old != nil && (old.Nlink > 1 || unix.Access(parent, unix.W_OK) != nil) {
		return c.overwrite(ctx, out)
	}
	folder, err := os.OpenFile(parent, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer folder.Close()
	at := place{folder, name}
	part, err := openPart(at.part())
	if err != nil {
		return err
	}
	defer part.Close()
	err = lockPart(part, at)
	if err != nil {
		return err
	}
	mode := c.entry.permissions()
	if old != nil {
		mode = old.Mode & 0o1777
	}
	err = c.fill(ctx, part)
	if err == nil {
		err = commit(part, at, c.entry, mode, old)
	}
	if err != nil {
		stat, _ := statOf(part)
		c.resumable = stat.Size > 0
	}
	if err != nil && !c.resumable {
		_ = at.part().remove()
	}
	return err
}

// lockPart also notices a copy that finished, and so renamed the part, after we opened it.
func lockPart(part *os.File, at place) error {
	err := lock(part, at.path())
	opened, _ := statOf(part)
	named, _ := at.part().stat()
	if err == nil && inodeOf(&opened) != inodeOf(&named) {
		return errBusy(at.path())
	}
	return err
}

// fill fetches the pieces that the part lacks.
func (c fileCopy) fill(ctx context.Context, part *os.File) error {
	kept, err := keptSize(part, c.entry)
	if err != nil {
		return err
	}
	var mu sync.Mutex
	present, missing := map[int64]bool{}, c.entry.dataSize()
	candidates := filter(c.entries.pieces(0), func(p piece) bool { return p.offset+p.length <= kept })
	err = c.sums(ctx, candidates, func(ctx context.Context, results []result) error {
		for _, r := range results {
			if r.matches(ctx, part) {
				mu.Lock()
				present[r.offset], missing = true, missing-r.length
				mu.Unlock()
			}
		}
		return c.sourceError(results)
	})
	if err != nil {
		return err
	}
	if len(present) > 0 {
		c.meter.note("resuming with %d of %d bytes", c.entry.dataSize()-missing, c.entry.dataSize())
	}
	c.meter.start(missing)
	pieces := filter(c.entries.pieces(0), func(p piece) bool { return !present[p.offset] })
	return c.receive(ctx, pieces, io.Discard, zeroExtended{part}, func(r result) error {
		mu.Lock()
		defer mu.Unlock()
		_, err := part.WriteAt(r.bytes, r.offset)
		return err
	})
}

func (c fileCopy) overwrite(ctx context.Context, out string) error {
	file, err := os.OpenFile(out, os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return err
	}
	return errors.Join(c.stream(ctx, file), file.Close())
}

func (c fileCopy) stream(ctx context.Context, to io.Writer) error {
	c.meter.start(c.entry.dataSize())
	return c.receive(ctx, c.entries.pieces(0), to, zeroExtended{bytes.NewReader(nil)}, func(result) error { return nil })
}

// receive stores pieces as they come, and writes and hashes the whole file in order. The
// bytes between the pieces come from rest.
func (c fileCopy) receive(ctx context.Context, pieces iter.Seq[piece], to io.Writer, rest io.ReaderAt, store func(result) error) error {
	hash := sha256.New()
	to = io.MultiWriter(to, hash)
	var position int64
	err := c.data(ctx, pieces, func(_ context.Context, results []result) error {
		err := c.sourceError(results)
		for i := 0; i < len(results) && err == nil; i++ {
			err = store(results[i])
		}
		return err
	}, func(ctx context.Context, results []result) error {
		for _, r := range results {
			err := copyRange(ctx, to, rest, position, r.offset-position)
			if err == nil {
				_, err = to.Write(r.bytes)
			}
			if err != nil {
				return err
			}
			position = r.offset + r.length
		}
		return nil
	})
	if err == nil {
		err = copyRange(ctx, to, rest, position, c.entry.Size-position)
	}
	if err != nil {
		return err
	}
	theirs, err := c.sum()
	if err == nil && !bytes.Equal(hash.Sum(nil), theirs) {
		return errChecksum
	}
	return err
}

// zeroExtended has zeros beyond the end of its content, as a file that ends in a hole will.
type zeroExtended struct{ content io.ReaderAt }

func (z zeroExtended) ReadAt(b []byte, offset int64) (int, error) {
	n, err := z.content.ReadAt(b, offset)
	if errors.Is(err, io.EOF) {
		clear(b[n:])
		return len(b), nil
	}
	return n, err
}
