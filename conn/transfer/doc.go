// Package transfer moves batches of ranges between our memory and a server's, over
// all the links to that server at once.
//
// A [Server] publishes memory by name, and can replace it in one step. A [Client]
// dials one or more of its addresses, lists and opens names, and reads or writes a
// [Batch] of ranges with one completion. Faster links take more of the work, and the
// work of a link that dies or falls behind moves to the others. No Write lands after
// its batch has completed.
//
// Every method may be called from any goroutine. In a callback of any reactor, those
// that would wait return an error that wraps conn.ErrInvalid.
package transfer
