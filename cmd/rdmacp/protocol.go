//go:build linux

package main

import (
	"crypto/sha256"
	"fmt"
	"os"
	"syscall"
)

// A file is three read-only regions, which the server publishes when a client asks:
//
//	NAME                 its present version
//	NAME/VERSION/data    its bytes
//	NAME/VERSION/sha256  their checksum, if the file still has that version
//
// A client reads them in that order. A base name has no slash, so none collide.
const (
	dataPart     = "data"
	checksumPart = "sha256"
)

// version changes whenever a file does. It is a hash, so that it tells a peer nothing.
type version [16]byte

func versionOf(info os.FileInfo) version {
	stat := info.Sys().(*syscall.Stat_t)
	sum := sha256.Sum256(fmt.Append(nil, stat.Ino, stat.Size, stat.Mtim, stat.Ctim))
	return version(sum[:])
}

func (v version) region(name, part string) string { return fmt.Sprintf("%s/%x/%s", name, v, part) }
