//go:build linux

package rdmagrpc_test

import (
	"context"
	"fmt"
	"log"

	"google.golang.org/grpc/health"
	pb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx := context.Background()
	r, err := reactor.New(reactor.Config{Provider: iwarp.Provider{}})
	check(err)
	defer func() { check(r.Shutdown(ctx)) }()

	server := rdmagrpc.NewServer(rdmagrpc.ServerConfig{})
	pb.RegisterHealthServer(server, health.NewServer())
	check(server.Listen(r, "127.0.0.1:0"))
	defer server.GracefulStop()

	client, err := rdmagrpc.Dial(ctx, r, server.Addr().String(), rdmagrpc.ClientConfig{})
	check(err)
	defer client.Close()
	response, err := pb.NewHealthClient(client).Check(ctx, &pb.HealthCheckRequest{})
	check(err)
	fmt.Println(response.GetStatus())
	// Output: SERVING
}
