//go:build linux

package main

import (
	"bytes"
	"encoding/gob"
	"math"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

func sample() manifest {
	return manifest{
		{Path: ".", Mode: unix.S_IFDIR},
		{Path: "folder", Mode: unix.S_IFDIR},
		{Path: "folder/file", Mode: unix.S_IFREG, Size: 3 * pieceSize, Extents: []extent{{1, 2}, {10, pieceSize + 1}}},
		{Path: "link", Mode: unix.S_IFLNK, Target: "/"},
		{Path: "hard", Mode: unix.S_IFREG, SameAs: 2},
	}
}

func TestManifestThatLeadsAstrayIsRefused(t *testing.T) {
	if sample().check() != nil || (manifest{}).check() == nil {
		t.Fatal("the sample is refused, or an empty manifest is not")
	}
	var bad []entry
	for _, path := range []string{"", ".", "..", "../x", "/", "/x", "folder/..", "folder/../x", "folder/", "link/x", "link", "folder/file/x", "missing/x", "a\x00b"} {
		bad = append(bad, entry{Path: path, Mode: unix.S_IFDIR})
	}
	for _, sameAs := range []int{-1, 1, 3, 4, 5, 99} {
		bad = append(bad, entry{Path: "x", Mode: unix.S_IFREG, SameAs: sameAs})
	}
	for _, extents := range [][]extent{{{-1, 2}}, {{0, 0}}, {{5, 6}}, {{5, math.MaxInt64}}, {{0, 5}, {4, 1}}} {
		bad = append(bad, entry{Path: "x", Mode: unix.S_IFREG, Size: 10, Extents: extents})
	}
	for _, e := range bad {
		if append(sample(), e).check() == nil {
			t.Errorf("%+v is accepted", e)
		}
	}
}

func TestPiecesSurviveARequest(t *testing.T) {
	want := []piece{{2, 1, 2}, {2, 10, pieceSize}, {2, pieceSize + 10, 1}}
	var text []byte
	for p := range sample().pieces(2) {
		text = p.append(text)
	}
	got, err := parsePieces(string(text), sample())
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v", got, err)
	}
}

func FuzzParsePieces(f *testing.F) {
	for _, p := range []piece{{2, 0, 1}, {3, 0, 0}, {5, 0, 0}, {-1, 0, 0}, {2, -1, 2}, {2, 1, 3 * pieceSize}, {2, 1, -1}} {
		f.Add(p.append(nil))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		pieces, _ := parsePieces(string(text), sample())
		for _, p := range pieces {
			if p.file != 2 || p.offset < 0 || p.length < 0 || p.length > 3*pieceSize-p.offset {
				t.Fatalf("%+v is accepted", p)
			}
		}
	})
}

func FuzzManifest(f *testing.F) {
	f.Add(appendGob(nil, sample()))
	f.Add(appendGob(nil, failures{1: "why"}))
	f.Fuzz(func(t *testing.T, answer []byte) {
		_ = gob.NewDecoder(bytes.NewReader(answer)).Decode(new(failures))
		var m manifest
		if gob.NewDecoder(bytes.NewReader(answer)).Decode(&m) != nil || m.check() != nil {
			return
		}
		for _, e := range m {
			if !filepath.IsLocal(e.Path) || e.dataSize() < 0 || e.dataSize() > e.Size {
				t.Errorf("%+v is accepted", e)
			}
		}
	})
}

func TestDamagedAnswerIsNoticed(t *testing.T) {
	for i := range len(seal([]byte("bytes"))) {
		answer := seal([]byte("bytes"))
		_, shortErr := unseal(answer[:i])
		answer[i] ^= 1
		_, err := unseal(answer)
		if err == nil || shortErr == nil {
			t.Errorf("damage at %d gave %v, and an end there %v", i, err, shortErr)
		}
	}
}
