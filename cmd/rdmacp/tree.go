//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"path"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// ownerAccess is what a folder needs while it is being filled.
const ownerAccess = 0o700

// treeCopy is the download of a folder. It makes the folders, compares the files that are
// there, fetches the others, makes the links, and last sets the folders' modes and times.
type treeCopy struct {
	*download
	root *os.Root
	// files has an element for each entry, which is nil unless that has content.
	files    []*treeFile
	problems atomic.Int64
}

func (d *download) copyTree(ctx context.Context, out string) error {
	err := os.Mkdir(out, ownerAccess)
	fresh := err == nil
	if !fresh && !errors.Is(err, fs.ErrExist) {
		return err
	}
	c := &treeCopy{download: d, files: make([]*treeFile, len(d.entries))}
	c.root, err = os.OpenRoot(out)
	if err != nil {
		return err
	}
	defer c.root.Close()
	top, err := c.root.Open(".")
	if err != nil {
		return err
	}
	defer top.Close()
	err = lock(top, out)
	if err != nil {
		return err
	}
	d.resumable = true
	defer c.closeParts()
	err = c.run(ctx, fresh)
	if err != nil {
		return err
	}
	d.resumable = false
	return c.summarize(out)
}

func (c *treeCopy) run(ctx context.Context, fresh bool) error {
	within := places{root: c.root}
	defer within.close()
	// A folder that we have just made has nothing to compare.
	made := map[string]bool{".": fresh}
	return inTurn(
		func() error {
			return c.each(ctx, &within, slices.All(c.entries), func(at place, i int) error { return c.prepare(at, i, made) })
		},
		func() error { return c.compare(ctx) },
		func() error { return c.fetchFiles(ctx) },
		func() error { return c.each(ctx, &within, slices.All(c.entries), c.finish) },
		func() error { return c.each(ctx, &within, slices.Backward(c.entries), c.finishFolder) },
	)
}

func inTurn(steps ...func() error) error {
	for _, step := range steps {
		err := step()
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *treeCopy) each(ctx context.Context, within *places, entries iter.Seq2[int, entry], visit func(place, int) error) error {
	for i, e := range entries {
		at, err := within.of(e.Path)
		if err == nil {
			err = cmp.Or(ctx.Err(), visit(at, i))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// skip reports an entry that the server cannot give us. The others are still copied.
func (c *treeCopy) skip(e *entry, problem string) {
	c.problems.Add(1)
	c.meter.note("%s: %s", printable(path.Join(c.name, e.Path)), problem)
}

func (c *treeCopy) prepare(at place, i int, made map[string]bool) (err error) {
	e := &c.entries[i]
	if e.Problem != "" {
		c.skip(e, printable(e.Problem))
	}
	switch {
	case isPartName(at.name):
		return fmt.Errorf("the server has sent %q, which is the name of an unfinished copy", e.Path)
	case e.is(unix.S_IFDIR) && !made[e.Path]:
		made[e.Path], err = c.makeFolder(at, e)
	case e.hasContent():
		c.files[i] = &treeFile{entry: e, missing: e.dataSize()}
		if !made[path.Dir(e.Path)] {
			err = c.files[i].survey(at)
		}
	}
	return err
}

// makeFolder replaces a link or a file that has the folder's name.
func (c *treeCopy) makeFolder(at place, e *entry) (made bool, err error) {
	err = unix.Mkdirat(at.fd(), at.name, ownerAccess)
	if !errors.Is(err, unix.EEXIST) {
		return err == nil, at.describe("mkdir", err)
	}
	stat, err := at.stat()
	switch {
	case err != nil:
	case !hasType(&stat, unix.S_IFDIR):
		return true, cmp.Or(at.remove(), at.describe("mkdir", unix.Mkdirat(at.fd(), at.name, ownerAccess)))
	case stat.Mode&ownerAccess != ownerAccess:
		err = c.root.Chmod(e.Path, fs.FileMode(stat.Mode|ownerAccess).Perm())
	}
	return false, err
}

// finish makes whatever has no bytes to fetch.
func (c *treeCopy) finish(at place, i int) error {
	e := &c.entries[i]
	switch {
	case c.files[i] != nil:
		return c.files[i].finish(at)
	case e.Problem != "", e.is(unix.S_IFDIR):
		return nil
	case e.SameAs != 0:
		return c.makeHardLink(at, e)
	case e.is(unix.S_IFLNK):
		return makeSpecial(at, e, func(part place) error { return unix.Symlinkat(e.Target, part.fd(), part.name) })
	case e.is(unix.S_IFIFO):
		return makeSpecial(at, e, makePipe(e.permissions()))
	}
	c.skip(e, "its type is not one that can be copied")
	return nil
}

func makeSpecial(at place, e *entry, create func(part place) error) error {
	_ = at.part().remove()
	err := at.describe("create", create(at.part()))
	if err != nil {
		return err
	}
	return replace(at, e)
}

func makePipe(mode uint32) func(place) error {
	return func(part place) error {
		err := unix.Mkfifoat(part.fd(), part.name, ownerAccess)
		if err != nil {
			return err
		}
		pipe, err := part.open(unix.O_RDONLY, 0)
		if err != nil {
			return err
		}
		defer pipe.Close()
		return unix.Fchmod(int(pipe.Fd()), mode)
	}
}

func (c *treeCopy) makeHardLink(at place, e *entry) error {
	first := c.files[e.SameAs]
	if first.failed {
		c.skip(e, "it is a hard link of a file that was not copied")
		return nil
	}
	within := places{root: c.root}
	defer within.close()
	from, err := within.of(first.entry.Path)
	if err == nil {
		err = makeSpecial(at, first.entry, func(part place) error { return unix.Linkat(from.fd(), from.name, part.fd(), part.name, 0) })
	}
	// A rename between two links of one file leaves both.
	return errors.Join(err, removeLeftover(at))
}

// removeLeftover removes a part that is no longer needed.
func removeLeftover(at place) error {
	err := at.part().remove()
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (c *treeCopy) finishFolder(at place, i int) error {
	e := &c.entries[i]
	if !e.is(unix.S_IFDIR) {
		return nil
	}
	folder, err := at.open(unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer folder.Close()
	return cmp.Or(at.setTimes(e), at.describe("set the mode of", unix.Fchmod(int(folder.Fd()), e.permissions())))
}

func (c *treeCopy) summarize(out string) error {
	var fetched, current int
	for _, f := range c.files {
		switch {
		case f == nil || f.failed:
		case f.current:
			current++
		default:
			fetched++
		}
	}
	c.meter.summarize(c.report)
	_, err := fmt.Fprintf(c.report, "%s: %d files fetched, %d already right\n", out, fetched, current)
	if c.problems.Load() > 0 {
		return fmt.Errorf("%d of the folder's entries were not copied", c.problems.Load())
	}
	return err
}
