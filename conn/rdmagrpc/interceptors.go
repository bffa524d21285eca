package rdmagrpc

import (
	"context"
	"slices"

	"google.golang.org/grpc"
)

// chainUnaryServer returns nil for an empty list, which lets generated code take its
// short path.
func chainUnaryServer(all []grpc.UnaryServerInterceptor) grpc.UnaryServerInterceptor {
	if len(all) == 0 {
		return nil
	}
	outer, inner := all[0], chainUnaryServer(all[1:])
	if inner == nil {
		return outer
	}
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		return outer(ctx, request, info, func(ctx context.Context, request any) (any, error) { return inner(ctx, request, info, handler) })
	}
}

func chainStreamServer(all []grpc.StreamServerInterceptor, info *grpc.StreamServerInfo, handler grpc.StreamHandler) grpc.StreamHandler {
	for _, outer := range slices.Backward(all) {
		inner := handler
		handler = func(service any, stream grpc.ServerStream) error { return outer(service, stream, info, inner) }
	}
	return handler
}

func chainUnaryClient(all []grpc.UnaryClientInterceptor, invoker grpc.UnaryInvoker) grpc.UnaryInvoker {
	for _, outer := range slices.Backward(all) {
		inner := invoker
		invoker = func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, options ...grpc.CallOption) error {
			return outer(ctx, method, request, reply, cc, inner, options...)
		}
	}
	return invoker
}

func chainStreamClient(all []grpc.StreamClientInterceptor, streamer grpc.Streamer) grpc.Streamer {
	for _, outer := range slices.Backward(all) {
		inner := streamer
		streamer = func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
			return outer(ctx, desc, cc, method, inner, options...)
		}
	}
	return streamer
}
