//go:build linux

package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

var errChanged = errors.New("it was changed or truncated during the copy")

// source is the file, or else the folder, that one client copies. Its bytes are read
// for each request, so that nothing known about them can be out of date.
type source struct {
	file    *os.File
	root    *os.Root
	entries manifest
	origins []origin
}

// origin is what the server keeps to itself about an entry.
type origin struct {
	version version
	// generated is the content of a file whose size says nothing.
	generated []byte
}

// version changes when a file is written to.
type version struct {
	inode             inode
	size              int64
	modified, changed unix.Timespec
}

func versionOf(stat *unix.Stat_t) version {
	return version{inodeOf(stat), stat.Size, stat.Mtim, stat.Ctim}
}

func (s *source) close() {
	if s.root != nil {
		_ = s.root.Close()
	} else {
		_ = s.file.Close()
	}
}

// answer appends the bytes of the pieces or their sums, and then any failures.
func (s *source) answer(ctx context.Context, b []byte, verb string, pieces []piece) []byte {
	within, failed := places{root: s.root}, failures{}
	defer within.close()
	for i, p := range pieces {
		size := answerSize(verb, p)
		b = slices.Grow(b, size)[:len(b)+size]
		answer := b[len(b)-size:]
		err := s.read(&within, p.file, func(content io.ReaderAt) error {
			if verb == verbSums {
				return sumOf(ctx, answer, content, p)
			}
			_, err := content.ReadAt(answer, p.offset)
			return err
		})
		if err != nil {
			// The buffer may have another client's bytes.
			clear(answer)
			failed[i] = withoutPath(err).Error()
		}
	}
	if len(failed) > 0 {
		b = appendGob(b, failed)
	}
	return b
}

func answerSize(verb string, p piece) int {
	if verb == verbSums {
		return sha256.Size
	}
	return int(p.length)
}

// read fails if, after use has returned, the file is not the one in the manifest.
func (s *source) read(within *places, index int, use func(io.ReaderAt) error) error {
	origin, file := &s.origins[index], s.file
	if origin.generated != nil {
		return use(bytes.NewReader(origin.generated))
	}
	if file == nil {
		at, err := within.of(s.entries[index].Path)
		if err == nil {
			file, err = at.open(unix.O_RDONLY, 0)
		}
		if err != nil {
			return err
		}
		defer file.Close()
	}
	useErr := use(file)
	stat, err := statOf(file)
	if errors.Is(useErr, io.EOF) || (err == nil && versionOf(&stat) != origin.version) {
		return errChanged
	}
	return errors.Join(withoutPath(useErr), err)
}

var readBuffers = sync.Pool{New: func() any { return new([256 << 10]byte) }}

// sumOf puts the SHA-256 of a piece in sum.
func sumOf(ctx context.Context, sum []byte, content io.ReaderAt, p piece) error {
	hash := sha256.New()
	err := copyRange(ctx, hash, content, p.offset, p.length)
	hash.Sum(sum[:0])
	return err
}

// copyRange returns io.EOF if the content ends too soon.
func copyRange(ctx context.Context, to io.Writer, content io.ReaderAt, offset, length int64) (err error) {
	buffer := readBuffers.Get().(*[256 << 10]byte)
	defer readBuffers.Put(buffer)
	for end := offset + length; offset < end && err == nil; err = ctx.Err() {
		b := buffer[:min(int64(len(buffer)), end-offset)]
		_, err = content.ReadAt(b, offset)
		if err == nil {
			_, err = to.Write(b)
		}
		if err != nil {
			return err
		}
		offset += int64(len(b))
	}
	return err
}
