package rdmagrpc

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// These are where gRPC keeps outgoing metadata, and a handler's stream, in a context.
var (
	outgoingKey = keyOf(func(ctx context.Context) { metadata.FromOutgoingContext(ctx) })
	streamKey   = keyOf(func(ctx context.Context) { grpc.ServerTransportStreamFromContext(ctx) })
)

// keyOf returns the key that lookUp asks a context for.
func keyOf(lookUp func(context.Context)) any {
	recorder := &keyRecorder{Context: context.Background()}
	lookUp(recorder)
	return recorder.key
}

type keyRecorder struct {
	context.Context
	key any
}

func (r *keyRecorder) Value(key any) any {
	r.key = key
	return nil
}

type callKey struct{}

// callContext is context.WithValue of callKey and of streamKey, within the call's own memory.
type callContext struct {
	context.Context
	call *serverCall
}

func (c *callContext) Value(key any) any {
	switch key {
	case callKey{}:
		return c.call
	case streamKey:
		return transportStream{c.call}
	}
	return c.Context.Value(key)
}
