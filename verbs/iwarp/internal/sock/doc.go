// Package sock is the non-blocking Linux sockets under the embedded provider.
// Calls on the message path allocate nothing. Those of a stream go through the scheduler,
// like those of package net, so that a long copy holds up no other goroutine.
package sock
