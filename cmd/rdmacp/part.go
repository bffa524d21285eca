//go:build linux

package main

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// A file appears under its name only when it is whole. Until then it is a part beside
// it, whose name is short whatever the file's, and is of a form that is never served.
const (
	partPrefix = ".rdmacp-"
	partSuffix = ".part"
	partLength = len(partPrefix) + 32 + len(partSuffix)
)

func (p place) part() place {
	sum := sha256.Sum256([]byte(p.name))
	return place{p.folder, fmt.Sprintf("%s%x%s", partPrefix, sum[:16], partSuffix)}
}

func isPartName(name string) bool {
	return len(name) == partLength && strings.HasPrefix(name, partPrefix) && strings.HasSuffix(name, partSuffix)
}

// openPart creates a part, or opens one that an earlier copy has left.
func openPart(part place) (*os.File, error) {
	const private = 0o600
	file, err := part.open(unix.O_RDWR|unix.O_CREAT|unix.O_EXCL, private)
	if !errors.Is(err, fs.ErrExist) {
		return file, err
	}
	file, err = part.open(unix.O_RDWR, 0)
	if err == nil && isOurs(file) {
		return file, nil
	}
	defer file.Close()
	// One that was killed after it had got its owner or mode is made anew. Another copy
	// may be at that very step, or be another user's.
	stat, _ := part.stat()
	switch {
	case err == nil:
		err = lock(file, part.path())
	case int(stat.Uid) == os.Geteuid():
		err = nil
	}
	if err == nil {
		err = part.remove()
	}
	if err != nil {
		return nil, err
	}
	return part.open(unix.O_RDWR|unix.O_CREAT|unix.O_EXCL, private)
}

func isOurs(file *os.File) bool {
	stat, err := statOf(file)
	return err == nil && hasType(&stat, unix.S_IFREG) && stat.Nlink == 1 && int(stat.Uid) == os.Geteuid()
}

// commit puts a finished part in its place. If that replaces a regular file, old
// describes it, and its owner is kept where that is permitted.
func commit(part *os.File, at place, e *entry, mode uint32, old *unix.Stat_t) (err error) {
	if e.dataSize() != e.Size {
		err = part.Truncate(e.Size)
	}
	if err == nil && old != nil {
		if part.Chown(int(old.Uid), int(old.Gid)) != nil {
			_ = part.Chown(-1, int(old.Gid))
		}
		// A crash must not take both the old content and the new.
		err = part.Sync()
	}
	if err == nil {
		err = at.describe("set the mode of", unix.Fchmod(int(part.Fd()), mode))
	}
	if err == nil {
		err = closeCopy(part)
	}
	if err != nil {
		return err
	}
	return replace(at, e)
}

// closeCopy reports what a close would, such as a full network file system, and keeps the
// file open and so locked.
func closeCopy(file *os.File) error {
	fd, err := unix.Dup(int(file.Fd()))
	if err == nil {
		err = unix.Close(fd)
	}
	if err != nil {
		return &fs.PathError{Op: "close", Path: file.Name(), Err: err}
	}
	return nil
}

// replace gives a place's part the times of an entry, and renames it over anything but a
// folder that has files.
func replace(at place, e *entry) error {
	part := at.part()
	err := part.setTimes(e)
	if err != nil {
		return err
	}
	err = unix.Renameat(at.fd(), part.name, at.fd(), at.name)
	if errors.Is(err, unix.EISDIR) && unix.Unlinkat(at.fd(), at.name, unix.AT_REMOVEDIR) == nil {
		err = unix.Renameat(at.fd(), part.name, at.fd(), at.name)
	}
	return at.describe("replace", err)
}

// hasHoles reports whether a file has no data where an entry has none, nor beyond its end.
func hasHoles(file *os.File, size int64, e *entry) bool {
	if size > e.Size {
		return false
	}
	if e.dataSize() == e.Size {
		return true
	}
	theirs := e.Extents
	for _, ours := range findExtents(file, size) {
		for len(theirs) > 0 && theirs[0].Offset+theirs[0].Length <= ours.Offset {
			theirs = theirs[1:]
		}
		if len(theirs) == 0 || ours.Offset < theirs[0].Offset || ours.Offset+ours.Length > theirs[0].Offset+theirs[0].Length {
			return false
		}
	}
	return true
}

// keptSize returns how much of a part may hold pieces of an entry. It empties a part that
// has bytes which no piece would overwrite.
func keptSize(part *os.File, e *entry) (int64, error) {
	stat, err := statOf(part)
	if err != nil || hasHoles(part, stat.Size, e) {
		return stat.Size, err
	}
	return 0, part.Truncate(0)
}

// lock fails if another copy holds the file. A file system without locks does without.
func lock(file *os.File, name string) error {
	if errors.Is(unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) {
		return errBusy(name)
	}
	return nil
}

func errBusy(name string) error { return fmt.Errorf("another rdmacp is writing %s", name) }
