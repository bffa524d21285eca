//go:build linux

package main

import (
	"fmt"
	"iter"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

// manifest describes a file or a tree. Its first entry has the path ".", and a folder
// comes before what it holds.
type manifest []entry

// entry is a file of any type.
type entry struct {
	Path string
	// Mode is as in stat(2).
	Mode               uint32
	Size               int64
	Accessed, Modified timestamp
	// Extents are the parts of a regular file that are not holes, in order.
	Extents []extent
	// Target is that of a symbolic link.
	Target string
	// SameAs, if not zero, is the earlier entry of which this is a hard link.
	SameAs int
	// Problem is why the entry cannot be copied, or a folder not completely.
	Problem string
}

type extent struct{ Offset, Length int64 }

type timestamp struct{ Seconds, Nanoseconds int64 }

func timestampOf(t unix.Timespec) timestamp {
	seconds, nanoseconds := t.Unix()
	return timestamp{seconds, nanoseconds}
}

func (e *entry) is(kind uint32) bool { return e.Mode&unix.S_IFMT == kind }

func (e *entry) hasContent() bool { return e.is(unix.S_IFREG) && e.SameAs == 0 && e.Problem == "" }

// permissions leaves out the set-user-id and set-group-id bits.
func (e *entry) permissions() uint32 { return e.Mode & 0o1777 }

func (e *entry) dataSize() (total int64) {
	for _, x := range e.Extents {
		total += x.Length
	}
	return total
}

// cursor is the data of a file that is left: its extents, less the first done bytes.
type cursor struct {
	file    int
	extents []extent
	done    int64
}

func (c *cursor) next() piece {
	x := c.extents[0]
	p := piece{c.file, x.Offset + c.done, min(pieceSize, x.Length-c.done)}
	c.done += p.length
	if c.done == x.Length {
		c.extents, c.done = c.extents[1:], 0
	}
	return p
}

// pieces yields the data of one of the manifest's files.
func (m manifest) pieces(file int) iter.Seq[piece] {
	return func(yield func(piece) bool) {
		for c := (cursor{file: file, extents: m[file].Extents}); len(c.extents) > 0; {
			if !yield(c.next()) {
				return
			}
		}
	}
}

// check refuses a manifest that could lead outside the copy, or through one of its links.
func (m manifest) check() error {
	if len(m) == 0 || m[0].Path != "." {
		return errDamaged
	}
	isFolder := make(map[string]bool, len(m))
	for i := range m {
		e := &m[i]
		_, repeated := isFolder[e.Path]
		placed := i == 0 || (isFolder[path.Dir(e.Path)] && e.Path == path.Clean(e.Path) && path.Base(e.Path) != "..")
		linked := e.SameAs == 0 || (e.SameAs > 0 && e.SameAs < i && m[e.SameAs].hasContent() && e.is(unix.S_IFREG))
		if repeated || !placed || !linked || strings.ContainsRune(e.Path, 0) || !e.extentsFit() {
			return fmt.Errorf("the server has sent an invalid entry for %q", e.Path)
		}
		isFolder[e.Path] = e.is(unix.S_IFDIR)
	}
	return nil
}

func (e *entry) extentsFit() bool {
	var end int64
	for _, x := range e.Extents {
		if x.Offset < end || x.Length <= 0 || x.Offset > e.Size || x.Length > e.Size-x.Offset || !e.hasContent() {
			return false
		}
		end = x.Offset + x.Length
	}
	return e.Size >= 0
}
