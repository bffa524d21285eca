//go:build linux

package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

// output is a file that appears only when it is whole. Until then its bytes are in
// a part file, written in order, and a file beside that says which version they are of.
type output struct {
	// target is where path leads.
	path, target string
	part         *os.File
	// size and sum cover the part file, from resume on.
	size int
	sum  hash.Hash
}

func (o *output) versionPath() string { return o.part.Name() + ".version" }

// partName is short whatever the file's name, and is one that no other program makes.
func partName(base string) string {
	sum := sha256.Sum256([]byte(base))
	return fmt.Sprintf(".rdmacp-%x.part", sum[:16])
}

func openOutput(path, name string) (*output, error) {
	info, err := os.Stat(path)
	if err == nil && info.IsDir() {
		path = filepath.Join(path, filepath.Base(name))
		info, err = os.Stat(path)
	}
	if err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s exists, and is not a regular file", path)
	}
	target, mode := path, os.FileMode(0o666)
	if err == nil {
		mode = 0o600
		target, err = filepath.EvalSymlinks(path)
		if err != nil {
			return nil, err
		}
	}
	folder, base := filepath.Split(target)
	part, err := os.OpenFile(folder+partName(base), os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, mode)
	if err != nil {
		return nil, err
	}
	// A file system without locks does without. The second test is for a copy that
	// finished, and so renamed the file, after we opened it.
	if errors.Is(unix.Flock(int(part.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) || !hasItsName(part) {
		_ = part.Close()
		return nil, fmt.Errorf("another rdmacp is writing %s", path)
	}
	return &output{path: path, target: target, part: part}, nil
}

func hasItsName(f *os.File) bool {
	opened, err := f.Stat()
	named, nameErr := os.Stat(f.Name())
	return err == nil && nameErr == nil && os.SameFile(opened, named)
}

// resume keeps what an earlier copy has left, if that is of this version.
func (o *output) resume(ctx context.Context, v version, size int) error {
	info, err := o.part.Stat()
	if err != nil {
		return err
	}
	if saved, _ := os.ReadFile(o.versionPath()); !bytes.Equal(saved, v[:]) || info.Size() > int64(size) {
		if info.Size() > 0 {
			note("the source has changed since the interrupted copy; starting again")
		}
		return o.restart(v)
	}
	o.size, o.sum = 0, sha256.New()
	for buffer := make([]byte, chunkSize); ctx.Err() == nil; {
		n, err := o.part.ReadAt(buffer, int64(o.size))
		o.sum.Write(buffer[:n])
		if o.size += n; errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (o *output) restart(v version) error {
	o.size, o.sum = 0, sha256.New()
	if err := o.part.Truncate(0); err != nil {
		return err
	}
	file, err := os.OpenFile(o.versionPath(), os.O_WRONLY|os.O_CREATE|os.O_TRUNC|unix.O_NOFOLLOW, 0o666)
	if err != nil {
		return err
	}
	_, err = file.Write(v[:])
	return errors.Join(err, file.Close())
}

// append hashes a chunk while it writes it.
func (o *output) append(chunk []byte) error {
	hashed := make(chan struct{})
	go func() {
		o.sum.Write(chunk)
		close(hashed)
	}()
	n, err := o.part.WriteAt(chunk, int64(o.size))
	// Starting the disk now leaves little for the final Sync.
	_ = unix.SyncFileRange(int(o.part.Fd()), int64(o.size), int64(n), unix.SYNC_FILE_RANGE_WRITE)
	<-hashed
	o.size += n
	return err
}

func (o *output) commit() error {
	if err := o.part.Sync(); err != nil {
		return err
	}
	old, err := os.Stat(o.target)
	if err == nil {
		owner := old.Sys().(*syscall.Stat_t)
		_ = o.part.Chown(int(owner.Uid), int(owner.Gid))
		err = o.part.Chmod(old.Mode().Perm())
	}
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if err := os.Rename(o.part.Name(), o.target); err != nil {
		return err
	}
	_ = os.Remove(o.versionPath())
	return nil
}

// close reports whether it leaves a part that is worth resuming.
func (o *output) close(worthless bool) (kept bool) {
	defer o.part.Close()
	info, err := o.part.Stat()
	if err != nil || !hasItsName(o.part) {
		return false
	}
	if worthless || info.Size() == 0 {
		_, _ = os.Remove(o.versionPath()), os.Remove(o.part.Name())
		return false
	}
	return true
}
