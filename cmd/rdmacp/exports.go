//go:build linux

package main

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/internal/cmdline"
)

// exports maps base names to the paths that are served. It is all that turns a peer's
// name into a path.
type exports map[string]string

var errNotCopyable = errors.New("not a regular file or a folder")

func findExports(paths []string) (exports, error) {
	if len(paths) == 0 {
		return nil, cmdline.Usagef("name the files or folders to serve")
	}
	all := exports{}
	for _, given := range paths {
		absolute, err := filepath.Abs(given)
		if err != nil {
			return nil, err
		}
		name := strings.ReplaceAll(filepath.Base(absolute), "/", "root")
		if all[name] != "" && filepath.Clean(all[name]) != filepath.Clean(given) {
			return nil, cmdline.Usagef("%s and %s have the same base name", all[name], given)
		}
		all[name] = given
		s, err := all.open(name)
		if err != nil {
			return nil, fmt.Errorf("serve %s: %w", given, withoutPath(err))
		}
		s.close()
	}
	return all, nil
}

func (x exports) names() []string { return slices.Sorted(maps.Keys(x)) }

// open follows the links in a name, as long as they stay within the folder that is served.
// If that is the only one, its own name may be left out.
func (x exports) open(name string) (*source, error) {
	name = path.Clean(name)
	first, rest, _ := strings.Cut(name, "/")
	served := x[first]
	if served == "" && len(x) == 1 {
		served, rest = x[x.names()[0]], name
	}
	info, err := os.Stat(served)
	switch {
	case err != nil:
		return nil, err
	case info.IsDir():
		return openWithin(served, path.Join(".", rest))
	case rest != "":
		return nil, unix.ENOENT
	case !info.Mode().IsRegular():
		return nil, errNotCopyable
	}
	file, err := os.OpenFile(served, os.O_RDONLY|unix.O_NONBLOCK, 0)
	return &source{file: file}, err
}

func openWithin(folder, name string) (*source, error) {
	root, err := os.OpenRoot(folder)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	s := new(source)
	info, err := root.Stat(name)
	switch {
	case err != nil:
	case info.IsDir():
		s.root, err = root.OpenRoot(name)
	case info.Mode().IsRegular():
		s.file, err = root.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	default:
		err = errNotCopyable
	}
	return s, err
}

// withoutPath keeps our paths from a peer.
func withoutPath(err error) error {
	inner, ok := errors.AsType[*fs.PathError](err)
	if ok {
		return inner.Err
	}
	return err
}
