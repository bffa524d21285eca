// Package failure tests that nothing hangs or leaks, and that service comes back,
// whatever a peer, a device or the application does. The tests run on the
// provider that package testenv names, wrapped to inject what it does not
// produce on demand.
package failure
