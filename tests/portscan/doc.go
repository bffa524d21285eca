// Package portscan tests that a listener on siw outlives a port scan. It leaves
// behind a device and listeners that the kernel cannot destroy safely, so
// tests/vm/run starts it last, and it does nothing until the run on siw.
package portscan
