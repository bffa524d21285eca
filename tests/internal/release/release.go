// Package release builds programs against the release that the module must stay
// compatible with, which it takes from git history.
package release

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// Commit is the release.
const Commit = "e5e42b6e729aaa251c4fce525f650ecbd15c64d1"

// Tree is the root folder of one version of the module.
type Tree string

// Current returns the working tree that the process runs in.
func Current(ctx context.Context) (Tree, error) {
	root, err := Tree(".").Run(ctx, "go", "list", "-m", "-f", "{{.Dir}}")
	return Tree(strings.TrimSpace(string(root))), err
}

// Run runs a command in the tree and returns its standard output.
func (t Tree) Run(ctx context.Context, name string, args ...string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Dir, cmd.Stderr = string(t), &stderr
	cmd.Env = append(cmd.Environ(), "GOWORK=off")
	output, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%v in %s: %w\n%s", cmd, t, err, &stderr)
	}
	return output, nil
}

// Extract writes the release into the empty folder dir. Each of programs names a
// folder that is taken from t instead, so that one source builds on both versions.
func (t Tree) Extract(ctx context.Context, dir string, programs ...string) (Tree, error) {
	archive, err := t.Run(ctx, "git", "archive", "--format=tar", Commit)
	if err != nil {
		return "", fmt.Errorf("the release is not in this checkout's git history: %w", err)
	}
	err = untar(dir, archive)
	if err != nil {
		return "", err
	}
	// In a subfolder of another repository, git archives only that subfolder.
	_, err = os.Stat(filepath.Join(dir, "go.mod"))
	if err != nil {
		return "", fmt.Errorf("the release is not in this checkout's git history: %w", err)
	}
	for _, program := range programs {
		to := filepath.Join(dir, program)
		err := errors.Join(os.RemoveAll(to), os.CopyFS(to, os.DirFS(filepath.Join(string(t), program))))
		if err != nil {
			return "", err
		}
	}
	return Tree(dir), nil
}

func untar(dir string, archive []byte) error {
	for files := tar.NewReader(bytes.NewReader(archive)); ; {
		header, err := files.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if header.Typeflag != tar.TypeReg {
			continue
		}
		path := filepath.Join(dir, header.Name)
		content, err := io.ReadAll(files)
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, content, 0o644))
		if err != nil {
			return err
		}
	}
}
