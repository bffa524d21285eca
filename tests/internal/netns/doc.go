// Package netns runs a test in a network namespace of its own, where it can slow
// or cut a link and add a second host. It needs Linux, iproute2, and either root or
// user namespaces, so the tests that use it carry the build tag netns.
package netns
