// Package native runs gRPC's own interop cases on conn/rdmagrpc, on every provider.
package native
