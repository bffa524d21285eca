// Package rdmagrpc runs gRPC's generated code on package rpc, without HTTP/2.
//
// A [Server] is a grpc.ServiceRegistrar and a [Client] is a grpc.ClientConnInterface, so
// existing stubs, handlers and interceptors run unchanged. Both ends must use this
// package. To serve stock clients too, register the same services on a grpc.Server.
//
// docs/grpc.md lists what differs from grpc-go.
package rdmagrpc
