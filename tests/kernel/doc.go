// Package kernel holds the tests that make sense only beside the kernel's devices. They
// have the build tag rdmavm, and run under tests/vm/run.
//
//   - stock_*: rdma-core's rping, rdma_client, rdma_server and ucmatose talk to us in both roles
//   - slowdriver: no rdma-core call that an adapter's firmware can hold up runs on the loop
//   - z_portscan: a listener on siw outlives a port scan
//   - the other files: dialling, datagrams and resuming across kinds of device
package kernel
