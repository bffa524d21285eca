// Package rdmagrpc runs gRPC's generated code on package rpc, without HTTP/2.
//
// A [Server] is a grpc.ServiceRegistrar and a [Client] is a grpc.ClientConnInterface, so
// existing stubs, handlers and interceptors run unchanged. A Client needs a Server of this
// package. With [ServerConfig.PlainTCP], a Server takes stock clients too, on the same port.
//
// docs/grpc.md lists what differs from grpc-go.
package rdmagrpc
