// Package interop checks the wire against programs that others wrote.
//
// With the build tag rdmavm, under tests/vm/run, rdma-core's rping, rdma_client,
// rdma_server and ucmatose talk to us in both roles. With the tag capture, tshark
// decodes the embedded provider's traffic on loopback, which needs the right to capture:
//
//	go test -tags capture ./tests/interop
package interop
