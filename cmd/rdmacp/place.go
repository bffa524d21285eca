//go:build linux

package main

import (
	"io/fs"
	"os"
	"path"
	"time"

	"golang.org/x/sys/unix"
)

// place is one name in an open folder. Nothing that is done to it follows a link.
type place struct {
	folder *os.File
	name   string
}

// places finds the places of paths within a root, which no path or link can lead out of.
// A place is valid until the next one is asked for.
type places struct {
	root   *os.Root
	parent string
	folder *os.File
}

func (p *places) of(name string) (place, error) {
	parent := path.Dir(name)
	if p.folder == nil || parent != p.parent {
		p.close()
		folder, err := p.root.OpenFile(parent, os.O_RDONLY|unix.O_DIRECTORY, 0)
		if err != nil {
			return place{}, err
		}
		p.parent, p.folder = parent, folder
	}
	return place{p.folder, path.Base(name)}, nil
}

func (p *places) close() {
	if p.folder != nil {
		_ = p.folder.Close()
		p.folder = nil
	}
}

func (p place) fd() int { return int(p.folder.Fd()) }

func (p place) path() string { return path.Join(p.folder.Name(), p.name) }

// describe adds the path to the error of a system call, if there is one.
func (p place) describe(operation string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: operation, Path: printable(p.path()), Err: err}
}

func (p place) stat() (stat unix.Stat_t, err error) {
	err = unix.Fstatat(p.fd(), p.name, &stat, unix.AT_SYMLINK_NOFOLLOW)
	return stat, p.describe("stat", err)
}

// open does not wait for the other end of a named pipe.
func (p place) open(flags int, mode uint32) (*os.File, error) {
	if flags&unix.O_EXCL == 0 {
		flags |= unix.O_NONBLOCK
	}
	fd, err := unix.Openat(p.fd(), p.name, flags|unix.O_NOFOLLOW|unix.O_NOCTTY|unix.O_CLOEXEC, mode)
	if err != nil {
		return nil, p.describe("open", err)
	}
	return os.NewFile(uintptr(fd), printable(p.path())), nil
}

func (p place) readLink() (string, error) {
	var target [unix.PathMax]byte
	n, err := unix.Readlinkat(p.fd(), p.name, target[:])
	return string(target[:max(0, n)]), p.describe("readlink", err)
}

func (p place) remove() error { return p.describe("remove", unix.Unlinkat(p.fd(), p.name, 0)) }

func (p place) setTimes(e *entry) error {
	var times [2]unix.Timespec
	for i, t := range []timestamp{e.Accessed, e.Modified} {
		// A time that this machine cannot hold becomes zero.
		times[i], _ = unix.TimeToTimespec(time.Unix(t.Seconds, t.Nanoseconds))
	}
	return p.describe("set the times of", unix.UtimesNanoAt(p.fd(), p.name, times[:], unix.AT_SYMLINK_NOFOLLOW))
}

func hasType(stat *unix.Stat_t, kind uint32) bool { return stat.Mode&unix.S_IFMT == kind }

func statOf(f *os.File) (stat unix.Stat_t, err error) {
	err = unix.Fstat(int(f.Fd()), &stat)
	return stat, err
}

// inode identifies a file.
type inode struct{ device, number uint64 }

//nolint:unconvert // The types differ between architectures.
func inodeOf(stat *unix.Stat_t) inode { return inode{uint64(stat.Dev), stat.Ino} }
