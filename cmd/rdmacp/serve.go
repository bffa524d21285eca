//go:build linux

package main

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func runServe(ctx context.Context, args []string) error {
	flags, options := cli.NewFlags("rdmacp serve", usage)
	options.Confirmed = true
	var addrs addressList
	var security tlsFlags
	flags.Var(&addrs, "addr", "listen on each `HOST:PORT` of a list; no host means every device, and port 0 a free one (default "+defaultAddr+")")
	security.define(flags, "serve only clients whose certificate is signed by one in this PEM `FILE`")
	public := flags.Bool("no-auth", false, "serve beyond loopback without -ca, to anyone who can connect")
	paths, err := cmdline.ParseMixed(flags, args)
	if err != nil {
		return err
	}
	if security.ca != "" && security.cert == "" {
		return cmdline.Usagef("-ca needs the server's own -cert and -key")
	}
	if security.ca == "" && !*public {
		err = requireLoopback(ctx, addrs.orDefault())
		if err != nil {
			return err
		}
	}
	tlsConfig, err := security.config()
	if err != nil {
		return err
	}
	served, err := findExports(paths)
	if err != nil {
		return err
	}
	return options.Run(ctx, func(r *reactor.Reactor) error { return serve(ctx, r, addrs.orDefault(), tlsConfig, served) })
}

func requireLoopback(ctx context.Context, addrs []string) error {
	for _, addr := range addrs {
		target, err := address.Parse(addr)
		if err != nil {
			return err
		}
		ips := []netip.Addr{target.IP}
		if target.Host != "" && !target.IP.IsValid() {
			ips, err = address.Lookup(ctx, net.DefaultResolver, "ip", target.Host)
		}
		if err != nil {
			return err
		}
		if slices.ContainsFunc(ips, func(ip netip.Addr) bool { return !ip.IsLoopback() }) {
			return cmdline.Usagef("anyone who reaches %s could read the files; check clients with -cert, -key and -ca, or add -no-auth", addr)
		}
	}
	return nil
}

func serve(ctx context.Context, r *reactor.Reactor, addrs []string, tlsConfig *tls.Config, served exports) error {
	s, err := startService(r, addrs, tlsConfig, served)
	if err != nil {
		return err
	}
	var actual addressList
	for _, addr := range s.server.Addrs() {
		actual = append(actual, addr.String())
	}
	fmt.Println("listening on", actual.String())
	<-ctx.Done()
	// A copy is many batches, and its client continues it on a later run.
	_ = s.server.Close()
	<-s.server.Done()
	return nil
}
