package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"google.golang.org/grpc"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// drainLimit is how long calls get to finish when a server stops.
const drainLimit = 10 * time.Second

// server is one gRPC server on two listeners, or a native server beside one on TCP.
type server struct {
	grpc *grpc.Server
	// rdma is a *stream.Listener or a *rdmagrpc.Server.
	rdma interface{ Shutdown(context.Context) error }
	at   endpoint
	// failed gets the result of each Serve.
	failed chan error
}

func startServer(r *reactor.Reactor, at endpoint, native bool) (*server, error) {
	s := &server{grpc: grpc.NewServer(), failed: make(chan error, 2)}
	pb.RegisterTestServiceServer(s.grpc, echoService{})
	if native {
		rdma, err := listenNative(r, at.rdma)
		if err != nil {
			return nil, err
		}
		s.rdma, s.at.rdma = rdma, rdma.Addr().String()
	} else {
		rdma, err := stream.Listen(r, at.rdma, stream.Config{})
		if err != nil {
			return nil, err
		}
		s.rdma, s.at.rdma = rdma, rdma.Addr().String()
		go func() { s.failed <- s.grpc.Serve(rdma) }()
	}
	tcp, err := net.Listen("tcp", at.tcp)
	if err != nil {
		return nil, errors.Join(err, s.stop())
	}
	s.at.tcp = tcp.Addr().String()
	go func() { s.failed <- s.grpc.Serve(tcp) }()
	return s, nil
}

func (s *server) stop() error {
	ctx, cancel := context.WithTimeout(context.Background(), drainLimit)
	defer cancel()
	context.AfterFunc(ctx, s.grpc.Stop)
	s.grpc.GracefulStop()
	// The last replies must leave before the reactor ends.
	return s.rdma.Shutdown(ctx)
}

func runServer(ctx context.Context, args []string) error {
	flags, options := cli.NewFlags("grpc server", usage)
	addr := flags.String("addr", defaultAddr, "listen on `HOST:PORT[,HOST:PORT]`, for RDMA and for TCP; TCP defaults to the next port")
	native := flags.Bool("native", false, nativeUsage)
	err := cmdline.Parse(flags, args)
	if err != nil {
		return err
	}
	at, err := parseEndpoint(*addr)
	if err != nil {
		return cmdline.Usagef("-addr: %w", err)
	}
	return options.Run(ctx, func(r *reactor.Reactor) error {
		s, err := startServer(r, at, *native)
		if err != nil {
			return err
		}
		fmt.Printf("listening on %v (RDMA by %s, TCP)\n", s.at, r.Provider())
		select {
		case <-ctx.Done():
		case err = <-s.failed:
		}
		return errors.Join(err, s.stop())
	})
}
