//go:build linux

package main

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func runServe(ctx context.Context, args []string) error {
	flags, options := cli.NewFlags("rdmacp serve", usage)
	var addrs addressList
	flags.Var(&addrs, "addr", "listen on each `HOST:PORT` of a list; no host means every device, and port 0 a free one (default "+defaultAddr+")")
	paths, err := parse(flags, args)
	if err != nil {
		return err
	}
	sources, err := findSources(paths)
	if err != nil {
		return err
	}
	return options.Run(ctx, func(r *reactor.Reactor) error {
		var o outlet
		listening := make(chan struct{})
		server, err := transfer.Listen(r, addrs.orDefault(), transfer.ServerConfig{
			Prepare: func(ctx context.Context, _ transfer.Peer, region string) error {
				name, _, _ := strings.Cut(region, "/")
				if sources[name] == nil {
					return transfer.ErrNotFound
				}
				<-listening
				return sources[name].prepare(ctx, o, region)
			},
		})
		if err != nil {
			return err
		}
		o = outlet{server: server, pins: r.Provider() != "iwarp"}
		close(listening)
		var actual addressList
		for _, addr := range server.Addrs() {
			actual = append(actual, addr.String())
		}
		fmt.Println("listening on", actual.String())
		<-ctx.Done()
		_ = server.Close()
		<-server.Done()
		return nil
	})
}

// findSources maps base names to files. It is all that turns a peer's name into a path.
func findSources(paths []string) (map[string]*source, error) {
	if len(paths) == 0 {
		return nil, cmdline.Usagef("name the files to serve")
	}
	sources := map[string]*source{}
	for _, path := range paths {
		s := &source{name: filepath.Base(path), path: path}
		if other := sources[s.name]; other != nil && filepath.Clean(other.path) != filepath.Clean(path) {
			return nil, cmdline.Usagef("%s and %s have the same base name", other.path, path)
		}
		file, _, err := s.open()
		if err != nil {
			return nil, err
		}
		sources[s.name], _ = s, file.Close()
	}
	return sources, nil
}
