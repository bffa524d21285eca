//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	// maxGenerated is the most that is read of a file whose size says nothing.
	maxGenerated = 64 << 20
	// entryCost is about what an entry takes beside its path.
	entryCost  = 256
	extentCost = 32
	blockSize  = 512
)

// scanner makes a source's manifest.
type scanner struct {
	*source
	ctx context.Context
	// forCopy asks also for extents and hard links.
	forCopy bool
	// charge fails when the server's manifests take too much memory.
	charge func(bytes int) error
	linked map[inode]int
}

func (s *scanner) scan() error {
	s.linked = map[inode]int{}
	top := s.file
	if top == nil {
		folder, err := s.root.Open(".")
		if err != nil {
			return err
		}
		defer folder.Close()
		return s.visit(place{folder, "."}, ".")
	}
	stat, err := statOf(top)
	if err != nil {
		return err
	}
	s.add(".", &stat)
	if s.forCopy {
		err = s.measure(top, &stat)
	}
	return errors.Join(err, s.chargeLast())
}

func (s *scanner) add(name string, stat *unix.Stat_t) {
	s.entries = append(s.entries, entry{Path: name, Mode: stat.Mode, Size: stat.Size, Accessed: timestampOf(stat.Atim), Modified: timestampOf(stat.Mtim)})
	s.origins = append(s.origins, origin{version: versionOf(stat)})
}

func (s *scanner) last() *entry { return &s.entries[len(s.entries)-1] }

func (s *scanner) chargeLast() error {
	e := s.last()
	return s.charge(entryCost + len(e.Path) + len(e.Target) + extentCost*len(e.Extents) + len(s.origins[len(s.origins)-1].generated))
}

// visit fails only if the whole scan must. Any other failure is the entry's Problem.
func (s *scanner) visit(at place, name string) error {
	if s.ctx.Err() != nil {
		return s.ctx.Err()
	}
	stat, err := at.stat()
	s.add(name, &stat)
	var folder *os.File
	var names []string
	switch {
	case err != nil:
	case hasType(&stat, unix.S_IFDIR):
		folder, names, err = readFolder(at)
		defer folder.Close()
	case hasType(&stat, unix.S_IFLNK):
		s.last().Target, err = at.readLink()
	case !s.forCopy, hasType(&stat, unix.S_IFIFO):
	case hasType(&stat, unix.S_IFREG):
		err = s.inspect(at, &stat)
	default:
		err = errors.New("sockets and devices are not copied")
	}
	if err != nil {
		s.last().Problem, s.last().Extents = withoutPath(err).Error(), nil
	}
	err = s.chargeLast()
	for i := 0; i < len(names) && err == nil; i++ {
		if !isPartName(names[i]) {
			err = s.visit(place{folder, names[i]}, path.Join(name, names[i]))
		}
	}
	return err
}

func readFolder(at place) (folder *os.File, names []string, err error) {
	folder, err = at.open(unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err == nil {
		names, err = folder.Readdirnames(0)
	}
	slices.Sort(names)
	return folder, names, err
}

func (s *scanner) inspect(at place, stat *unix.Stat_t) error {
	s.last().SameAs = s.linked[inodeOf(stat)]
	if s.last().SameAs != 0 {
		return nil
	}
	var file *os.File
	var err error
	if mayBeGenerated(stat) || mayHaveHoles(stat) {
		file, err = at.open(unix.O_RDONLY, 0)
		if err != nil {
			return err
		}
		defer file.Close()
	}
	err = s.measure(file, stat)
	if err == nil && stat.Nlink > 1 {
		s.linked[inodeOf(stat)] = len(s.entries) - 1
	}
	return err
}

// mayBeGenerated recognises the files of /proc and /sys, whose size is not that of their content.
func mayBeGenerated(stat *unix.Stat_t) bool {
	return stat.Blocks == 0 && (stat.Size == 0 || stat.Size == int64(os.Getpagesize()))
}

func mayHaveHoles(stat *unix.Stat_t) bool { return stat.Blocks*blockSize < stat.Size }

// measure finds the extents of the last entry. It needs the file only if that may be
// generated or have holes.
func (s *scanner) measure(file *os.File, stat *unix.Stat_t) error {
	e := s.last()
	if mayBeGenerated(stat) {
		content, err := readGenerated(file)
		if err != nil {
			return err
		}
		e.Size, s.origins[len(s.origins)-1].generated = int64(len(content)), content
	} else if mayHaveHoles(stat) {
		e.Extents = findExtents(file, e.Size)
		return nil
	}
	if e.Size > 0 {
		e.Extents = []extent{{0, e.Size}}
	}
	return nil
}

// readGenerated goes past package os, which would wait for a file such as /proc/kmsg.
func readGenerated(file *os.File) (content []byte, err error) {
	buffer := make([]byte, os.Getpagesize())
	for len(content) <= maxGenerated {
		n, err := unix.Read(int(file.Fd()), buffer)
		if err != nil || n == 0 {
			return content, err
		}
		content = append(content, buffer[:n]...)
	}
	return nil, fmt.Errorf("its size reads as 0, and it has over %d MiB", maxGenerated>>20)
}

func findExtents(file io.Seeker, size int64) (extents []extent) {
	for end := int64(0); end < size; {
		start, err := file.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) || start >= size {
			break
		}
		if err == nil {
			end, err = file.Seek(start, unix.SEEK_HOLE)
		}
		if err != nil || end <= start {
			// The file system cannot tell.
			return []extent{{0, size}}
		}
		extents = append(extents, extent{start, min(end, size) - start})
	}
	return extents
}
