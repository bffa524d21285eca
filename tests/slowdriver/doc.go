// Package slowdriver tests that no slow rdma-core call runs on the loop, by
// preloading a library that makes each as slow as an adapter's firmware can be.
// Its test runs only under tests/vm/run.
package slowdriver
