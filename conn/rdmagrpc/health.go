package rdmagrpc

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/rdmareactor/rdmareactor/conn/rpc"
)

// healthRetry is the time between the end of one Watch and the next.
const healthRetry = time.Second

// followHealth is an rpc.BalancerConfig.Health.
func (c *Client) followHealth(ctx context.Context, server *rpc.Client, report func(error)) {
	for {
		err := c.watchHealth(ctx, server, report)
		if status.Code(err) == codes.Unimplemented {
			// As in gRPC, a server without the service counts as healthy.
			report(nil)
			return
		}
		report(fmt.Errorf("its health could not be watched: %w", err))
		select {
		case <-ctx.Done():
			return
		case <-time.After(healthRetry):
		}
	}
}

// watchHealth reports what one Watch says, and returns why that ended. As in gRPC, it has
// the client's credentials, and goes through no interceptor.
func (c *Client) watchHealth(ctx context.Context, server *rpc.Client, report func(error)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	k := &clientCall{client: c, ctx: ctx, method: healthpb.Health_Watch_FullMethodName}
	stream, err := server.Open(ctx, rpc.Call{Method: k.method[1:], Prepare: k.prepareFor})
	if err != nil {
		return callStatus(err, nil)
	}
	request, err := proto.Marshal(&healthpb.HealthCheckRequest{Service: c.cfg.HealthService})
	if err != nil {
		return err
	}
	// Recv tells of any failure.
	_ = stream.Send(request)
	stream.CloseSend()
	for {
		message, err := stream.Recv()
		if err != nil {
			return callStatus(err, stream.Trailer())
		}
		var response healthpb.HealthCheckResponse
		err = proto.Unmarshal(message, &response)
		if err == nil && response.GetStatus() != healthpb.HealthCheckResponse_SERVING {
			err = fmt.Errorf("its health service says %v", response.GetStatus())
		}
		report(err)
	}
}
