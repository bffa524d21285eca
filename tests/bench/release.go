//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"

	"github.com/rdmareactor/rdmareactor/tests/internal/release"
)

const (
	// releaseVariable names this program as built against the release, in the guest.
	releaseVariable = "RDMAREACTOR_BENCH_RELEASE"
	// tolerance is how much worse than the release a row may be.
	tolerance = 0.1
)

// withReleaseAsPeer pits each row's job against the same job on the release, which it
// builds in dir. Rows that differed only in their peer become one, and those that it
// cannot run are left out.
func withReleaseAsPeer(ctx context.Context, dir string, rows []row) (compared []row, err error) {
	program := os.Getenv(releaseVariable)
	if program == "" {
		program, err = buildRelease(ctx, dir, buildTags())
		if err != nil {
			return nil, err
		}
	}
	for _, r := range rows {
		if r.ours.Kind == besideCall || slices.ContainsFunc(compared, func(earlier row) bool { return earlier.ours == r.ours }) {
			continue
		}
		r.target = 1 - tolerance
		if lessIsBetter(r.unit) {
			r.target = 1 + tolerance
		}
		r.peer, r.peerName = instead(func(j *job) { j.program = program }), "release "+release.Commit[:7]
		compared = append(compared, r)
	}
	return compared, nil
}

// buildRelease builds this program's source against the release's library, so that
// the library is the only difference.
func buildRelease(ctx context.Context, dir, tags string) (program string, err error) {
	fmt.Fprintln(os.Stderr, "building the release")
	current, err := release.Current(ctx)
	if err != nil {
		return "", err
	}
	old, err := current.Extract(ctx, filepath.Join(dir, "release"), "tests/bench", "tests/internal/release")
	if err != nil {
		return "", err
	}
	// A provider follows the contract of its own version.
	const provider = "tests/bench/noio.go"
	source, err := current.Run(ctx, "git", "show", release.Commit+":"+provider)
	if err != nil {
		return "", err
	}
	err = os.WriteFile(filepath.Join(string(old), provider), source, 0o600)
	err = errors.Join(err, os.Remove(filepath.Join(string(old), "tests/bench/unreleased.go")))
	if err != nil {
		return "", err
	}
	program = filepath.Join(dir, "bench-release")
	return program, build(ctx, old, program, tags)
}

func build(ctx context.Context, tree release.Tree, program, tags string) error {
	_, err := tree.Run(ctx, "go", "build", "-tags="+tags, "-o", program, "./tests/bench")
	return err
}

// buildTags returns those that this program was built with.
func buildTags() string {
	info, ok := debug.ReadBuildInfo()
	if ok {
		for _, setting := range info.Settings {
			if setting.Key == "-tags" {
				return setting.Value
			}
		}
	}
	return ""
}
