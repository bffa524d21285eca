// Package network holds the tests that make or watch a network of their own: slow
// links, links that are cut, and hosts with several addresses. Most need the build tag
// netns. One has the tag rdmavm and runs in the guest. With the tag capture, tshark
// decodes the embedded provider's traffic on loopback, which needs the right to capture.
package network
