//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/rdmareactor/rdmareactor/tests/internal/release"
)

const (
	figuresPath = "docs/performance.json"
	chartPath   = "docs/performance.svg"
)

var tablesOfPage = map[string][]table{
	"README.md":           {headlineTable},
	"docs/performance.md": {programTable, primitiveTable},
}

// publish puts a row's figures in docs/performance.json, and writes from that the files
// that show them.
func publish(ctx context.Context, name string, got result) error {
	tree, err := release.Current(ctx)
	if err != nil {
		return fmt.Errorf("run this from a checkout: %w", err)
	}
	root := string(tree)
	kept, err := readFigures(root)
	if err != nil {
		return err
	}
	kept[name] = got
	files, err := render(root, kept)
	if err != nil {
		return err
	}
	for path, text := range files {
		err = errors.Join(err, os.WriteFile(filepath.Join(root, path), []byte(text), 0o644))
	}
	return err
}

func readFigures(root string) (kept map[string]result, err error) {
	encoded, err := os.ReadFile(filepath.Join(root, figuresPath))
	if err != nil {
		return nil, err
	}
	err = json.Unmarshal(encoded, &kept)
	return kept, err
}

// render returns the text of each file that shows figures, by its path below root.
func render(root string, results map[string]result) (map[string]string, error) {
	encoded, err := json.Marshal(results)
	if err != nil {
		return nil, err
	}
	files := map[string]string{
		// One row to a line keeps the file's history readable.
		figuresPath: strings.ReplaceAll(string(encoded), `},"`, "},\n\"") + "\n",
		chartPath:   chart(results),
	}
	for path, tables := range tablesOfPage {
		page, err := os.ReadFile(filepath.Join(root, path))
		if err != nil {
			return nil, err
		}
		files[path], err = fill(string(page), tables, results)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
	}
	return files, nil
}
