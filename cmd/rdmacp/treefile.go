//go:build linux

package main

import (
	"cmp"
	"context"
	"iter"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// treeFile is a regular file of a tree that is being copied.
type treeFile struct {
	entry *entry
	// old describes the regular file that has its name, and kept is how much of a part an
	// earlier copy has left.
	old  *unix.Stat_t
	kept int64

	// mu guards the rest. It also keeps writers from spinning on the kernel's lock.
	mu sync.Mutex
	// current means that the old file has the right content, as far as it has been compared.
	current bool
	// present has the offsets of the pieces that the part has, and missing counts the
	// bytes of the others.
	present map[int64]bool
	missing int64
	// part is open from the first piece that is fetched until the last.
	part         *os.File
	done, failed bool
}

// survey looks at what an earlier copy has left.
func (f *treeFile) survey(at place) error {
	old, err := at.stat()
	if err == nil && hasType(&old, unix.S_IFREG) {
		f.old = &old
	}
	_, err = at.part().stat()
	if err == nil {
		part, err := openPart(at.part())
		if err != nil {
			return err
		}
		defer part.Close()
		f.kept, err = keptSize(part, f.entry)
		if err != nil || f.kept > 0 {
			return err
		}
		_ = at.part().remove()
	}
	// Setting the mode or times of a file with several names would reach outside the copy.
	if f.old == nil || old.Size != f.entry.Size || (old.Nlink > 1 && !f.hasMetadata()) {
		return nil
	}
	file, err := at.open(unix.O_RDONLY, 0)
	f.current = err == nil && hasHoles(file, old.Size, f.entry)
	_ = file.Close()
	return nil
}

func (f *treeFile) hasMetadata() bool {
	return f.old.Mode&^unix.S_IFMT == f.entry.permissions() && timestampOf(f.old.Mtim) == f.entry.Modified
}

// filesAtOnce is how many large files take turns, since one file takes one writer at a time.
const filesAtOnce = 4

// piecesWhere yields the pieces that wanted picks, which it asks with their file's lock.
func (c *treeCopy) piecesWhere(wanted func(*treeFile, piece) bool) iter.Seq[piece] {
	return filter(c.interleaved, func(p piece) bool {
		f := c.files[p.file]
		f.mu.Lock()
		defer f.mu.Unlock()
		return wanted(f, p)
	})
}

// interleaved yields every piece, with a request's worth of one file at a time.
func (c *treeCopy) interleaved(yield func(piece) bool) {
	var active []cursor
	for next := 0; next < len(c.entries) || len(active) > 0; {
		turn := cursor{file: next}
		if next < len(c.entries) && len(active) < filesAtOnce {
			turn.extents = c.entries[next].Extents
			next++
		} else {
			turn, active = active[0], active[1:]
		}
		for i := 0; i < maxData/pieceSize && len(turn.extents) > 0; i++ {
			if !yield(turn.next()) {
				return
			}
		}
		if len(turn.extents) > 0 {
			active = append(active, turn)
		}
	}
}

// eachResult makes a handler of a request's results from one of a single result.
func (c *treeCopy) eachResult(handle func(context.Context, *treeFile, place, result) error) func(context.Context, []result) error {
	return func(ctx context.Context, results []result) error {
		within := places{root: c.root}
		defer within.close()
		for _, r := range results {
			at, err := within.of(c.entries[r.file].Path)
			if err == nil {
				err = handle(ctx, c.files[r.file], at, r)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
}

// compare finds the files that are already right, and the pieces that parts have.
func (c *treeCopy) compare(ctx context.Context) error {
	candidates := c.piecesWhere(func(f *treeFile, p piece) bool { return f.current || p.offset+p.length <= f.kept })
	return c.sums(ctx, candidates, c.eachResult(func(ctx context.Context, f *treeFile, at place, r result) error {
		if f.kept > 0 {
			at = at.part()
		}
		local, err := at.open(unix.O_RDONLY, 0)
		matches := err == nil && r.matches(ctx, local)
		_ = local.Close()
		f.mu.Lock()
		defer f.mu.Unlock()
		f.current = f.current && matches
		if f.kept > 0 && matches {
			if f.present == nil {
				f.present = map[int64]bool{}
			}
			f.present[r.offset] = true
			f.missing -= r.length
		}
		return nil
	}))
}

func (c *treeCopy) fetchFiles(ctx context.Context) error {
	var total int64
	for _, f := range c.files {
		if f != nil && !f.current {
			total += f.missing
		}
	}
	c.meter.start(total)
	pieces := c.piecesWhere(func(f *treeFile, p piece) bool { return !f.current && !f.failed && !f.present[p.offset] })
	return c.data(ctx, pieces, c.eachResult(c.store), nil)
}

func (c *treeCopy) store(_ context.Context, f *treeFile, at place, r result) (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case f.failed:
		return nil
	case r.err != nil:
		f.failed = true
		f.closePart()
		c.skip(f.entry, r.err.Error())
		return removeLeftover(at)
	case f.part == nil:
		f.part, err = openPart(at.part())
	}
	if err == nil {
		_, err = f.part.WriteAt(r.bytes, r.offset)
	}
	f.missing -= r.length
	if err != nil || f.missing > 0 {
		return err
	}
	return f.commit(at)
}

func (f *treeFile) commit(at place) error {
	defer f.closePart()
	f.done = true
	return commit(f.part, at, f.entry, f.entry.permissions(), f.old)
}

// finish deals with a file that had nothing to fetch.
func (f *treeFile) finish(at place) (err error) {
	switch {
	case f.done || f.failed || (f.current && f.hasMetadata()):
		return nil
	case !f.current:
		f.part, err = openPart(at.part())
		if err != nil {
			return err
		}
		return f.commit(at)
	}
	file, err := at.open(unix.O_RDONLY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	return cmp.Or(at.describe("set the mode of", unix.Fchmod(int(file.Fd()), f.entry.permissions())), at.setTimes(f.entry))
}

func (f *treeFile) closePart() {
	_ = f.part.Close()
	f.part = nil
}

func (c *treeCopy) closeParts() {
	for _, f := range c.files {
		if f != nil {
			f.closePart()
		}
	}
}
