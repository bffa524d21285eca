// Package verbstest tests RDMA providers and the programs that use them.
//
// [Run] checks a provider against the contract of package verbs.
package verbstest
