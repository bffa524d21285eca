package ring

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

const seals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL

// createFile returns new shared memory, and its mapping.
func createFile(name string, size int) (fd int, file []byte, err error) {
	fd, err = unix.MemfdCreate("rdmareactor-"+name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return -1, nil, fmt.Errorf("create shared memory: %w", err)
	}
	err = unix.Ftruncate(fd, int64(size))
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	}
	if err == nil {
		file, err = unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		_ = unix.Close(fd)
		return -1, nil, fmt.Errorf("create shared memory: %w", err)
	}
	return fd, file, nil
}

// mapFile takes only a file that the peer cannot make fault under us.
func mapFile(fd, size int) ([]byte, error) {
	var (
		stat unix.Stat_t
		fs   unix.Statfs_t
	)
	sealed, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if errors.Join(err, unix.Fstat(fd, &stat), unix.Fstatfs(fd, &fs)) != nil ||
		sealed&seals != seals || stat.Size != int64(size) || fs.Type != unix.TMPFS_MAGIC {
		return nil, errors.New("the shared memory is not a sealed file of the right size")
	}
	return unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
}

// unmap cannot fail on what we own.
func unmap(file []byte) { _ = unix.Munmap(file) }
