// Package slowlink tests that a connection lives for as long as its bytes move, and
// no longer. Its tests need the build tag netns, or rdmavm in the guest.
package slowlink
