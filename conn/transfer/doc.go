// Package transfer moves batches of ranges between our memory and a server's, over
// all the links to that server at once.
//
// A [Server] publishes memory by name. A [Client] dials one or more of its
// addresses, opens a name, and reads or writes a [Batch] of ranges with one
// completion. Faster links take more of the work, and the work of a link that dies
// moves to the others. No Write lands after its batch has completed.
//
// Every method may be called from any goroutine. Those that wait, which are
// [Listen], [Dial], [Client.Open], [Transfer.Wait] and [Publication.Withdraw], must
// not be called in a callback of the reactor.
package transfer
