// Package sock is the non-blocking Linux sockets under the embedded provider.
// Calls on the message path allocate nothing, and most bypass the scheduler.
package sock
