// Package integration tests the public API on the provider that package testenv names:
// the embedded one by default, and kernel devices under tests/vm/run.
//
//   - combined_*: every layer with every combination of a connection's features
//   - embedding_*: unmodified servers and clients over conn/stream
//   - rdmagrpc_*: gRPC's own interop cases on conn/rdmagrpc
//   - shm_* and tls_*: shared memory and TLS
//   - the other files: package conn
package integration
