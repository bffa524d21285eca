// Package rpc makes calls and replies of plain bytes, for use with any codec.
//
// [Listen] serves named methods. A handler runs on the reactor's loop ([OnLoop])
// or, if it may block, on a bounded set of workers ([OnWorker]) or a goroutine of
// its own ([OnGoroutine]), and answers at once or later from any goroutine. [Dial]
// returns a client that reconnects by itself and carries many calls at a time,
// answered in any order. A call's deadline, cancellation, trace and metadata reach
// its handler, and it can offer memory for bulk data each way. Calls take turns on the
// connection, so a large one holds up no other. [Client.Open] starts a stream, and
// [NewBalancer] spreads calls over several servers.
//
// No call that may have run is ever repeated. Every failure is a [*CallError], which
// tells whether it may have.
package rpc
