//go:build linux

package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
)

// maxPinned is the largest file that a device may lock in memory. A larger one is paged
// in as it is read, and travels as messages.
const maxPinned = 1 << 30

var errChanged = errors.New("the file has changed")

// outlet is where files are published. pins means that its devices lock what they use.
type outlet struct {
	server *transfer.Server
	pins   bool
}

// source is a path that is served, whose file may change or be replaced.
type source struct {
	name, path string

	mu sync.Mutex
	// current is nil until a client asks.
	current *snapshot
}

// snapshot is one version of a source.
type snapshot struct {
	version   version
	file      *os.File
	mapping   []byte
	published []*transfer.Publication
	// hashed is closed when the checksum is published, or hashErr is set.
	hashed  chan struct{}
	hashErr error
}

func (s *source) open() (*os.File, os.FileInfo, error) {
	// A named pipe must not block us.
	file, err := os.OpenFile(s.path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, nil, err
	}
	info, err := file.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = &fs.PathError{Op: "serve", Path: s.path, Err: errors.New("not a regular file")}
	}
	if err == nil && info.Size() == 0 && hasBytes(file) {
		err = &fs.PathError{Op: "serve", Path: s.path, Err: errors.New("the file has bytes, although its size reads as 0")}
	}
	if err != nil {
		_ = file.Close()
		return nil, nil, err
	}
	return file, info, nil
}

func hasBytes(file *os.File) bool {
	n, _ := file.ReadAt(make([]byte, 1), 0)
	return n > 0
}

// prepare makes sure that a region is published only if it describes the file as it is.
func (s *source) prepare(ctx context.Context, o outlet, region string) error {
	current, err := s.refresh(o)
	if err == nil && region == current.version.region(s.name, checksumPart) {
		select {
		case <-current.hashed:
		case <-ctx.Done():
			return ctx.Err()
		}
		if _, err = s.refresh(o); err == nil {
			err = current.hashErr
		}
	}
	// The peer has no business with our paths.
	if inner, ok := errors.AsType[*fs.PathError](err); ok {
		return inner.Err
	}
	return err
}

func (s *source) refresh(o outlet) (*snapshot, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	file, info, err := s.open()
	if err == nil && s.current != nil && s.current.version == versionOf(info) {
		return s.current, file.Close()
	}
	if s.current != nil {
		s.current.retire()
		s.current = nil
	}
	if err != nil {
		return nil, err
	}
	next := &snapshot{version: versionOf(info), file: file, hashed: make(chan struct{})}
	if err := next.publishData(o, s.name, int(info.Size())); err != nil {
		next.retire()
		return nil, err
	}
	s.current = next
	go s.hash(o, next)
	return next, nil
}

func (n *snapshot) publishData(o outlet, name string, size int) (err error) {
	if size > 0 {
		if n.mapping, err = unix.Mmap(int(n.file.Fd()), 0, size, unix.PROT_READ, unix.MAP_SHARED); err != nil {
			return fmt.Errorf("map the file: %w", err)
		}
	}
	return errors.Join(n.publish(o, n.version.region(name, dataPart), n.mapping), n.publish(o, name, n.version[:]))
}

func (n *snapshot) publish(o outlet, region string, mem []byte) error {
	// The version and the checksum are too small to be worth a registration.
	unpinned := len(mem) <= sha256.Size || (o.pins && len(mem) > maxPinned)
	p, err := o.server.Publish(region, mem, transfer.RegionConfig{Access: conn.RemoteRead, Unpinned: unpinned})
	if err == nil {
		n.published = append(n.published, p)
	}
	return err
}

// hash runs beside the first copy. It reads the file and not the mapping, where a
// truncation would be a crash.
func (s *source) hash(o outlet, n *snapshot) {
	defer close(n.hashed)
	sum := sha256.New()
	_, err := io.CopyBuffer(sum, io.NewSectionReader(n.file, 0, int64(len(n.mapping))), make([]byte, 1<<20))
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.current != n:
		n.hashErr = errChanged
	case err == nil:
		n.hashErr = n.publish(o, n.version.region(s.name, checksumPart), sum.Sum(nil))
	default:
		// The next client tries again.
		n.retire()
		s.current, n.hashErr = nil, err
	}
}

// retire frees the names and stops the hashing at once, and unmaps when that is safe.
func (n *snapshot) retire() {
	_ = n.file.Close()
	for _, p := range n.published {
		_ = p.Close()
	}
	go func() {
		for _, p := range n.published {
			<-p.Done()
		}
		if n.mapping != nil {
			_ = unix.Munmap(n.mapping)
		}
	}()
}
