package main

import (
	"context"
	"strings"

	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const nativeUsage = "run the same stubs on conn/rdmagrpc, without HTTP/2; the client and its servers must agree"

func listenNative(r *reactor.Reactor, addr string) (*rdmagrpc.Server, error) {
	server := rdmagrpc.NewServer(rdmagrpc.ServerConfig{})
	pb.RegisterTestServiceServer(server, echoService{})
	return server, server.Listen(r, addr)
}

// runNative calls the servers that RDMA reaches, or all over TCP if it reaches none.
func (p plan) runNative(ctx context.Context, r *reactor.Reactor) error {
	var addrs []string
	for _, server := range p.servers {
		addrs = append(addrs, server.rdma)
	}
	limited, cancel := context.WithTimeout(ctx, p.budget)
	defer cancel()
	channel, err := rdmagrpc.Dial(limited, r, strings.Join(addrs, ","), rdmagrpc.ClientConfig{})
	if err != nil {
		cmdline.Warnf("falling back to TCP for every server: %v", err)
		return p.run(ctx, nil)
	}
	defer func() {
		_ = channel.Close()
		<-channel.Done()
	}()
	return p.call(ctx, pb.NewTestServiceClient(channel), " over native RDMA")
}
