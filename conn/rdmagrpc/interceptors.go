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

// chainStreamServer gives each call a copy of info, which an interceptor may change.
func chainStreamServer(all []grpc.StreamServerInterceptor, info grpc.StreamServerInfo, handler grpc.StreamHandler) grpc.StreamHandler {
	if len(all) == 0 {
		return handler
	}
	return func(service any, stream grpc.ServerStream) error {
		own, next := info, handler
		for _, outer := range slices.Backward(all) {
			inner := next
			next = func(service any, stream grpc.ServerStream) error { return outer(service, stream, &own, inner) }
		}
		return next(service, stream)
	}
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
