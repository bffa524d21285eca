// Package verbstest tests RDMA providers and the programs that use them.
//
// [Run] checks a provider against the contract of package verbs. A [Fabric] runs
// reactors on simulated machines and a simulated clock. A [Faulty] makes any
// provider misbehave, and a [Strict] holds it to the rules of a real adapter's driver.
package verbstest
