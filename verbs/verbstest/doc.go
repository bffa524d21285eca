// Package verbstest tests RDMA providers and the programs that use them.
//
// [Run] checks a provider against the contract of package verbs. A [Fabric] runs
// reactors on simulated machines and a simulated clock, and a [Faulty] makes any
// provider misbehave.
package verbstest
