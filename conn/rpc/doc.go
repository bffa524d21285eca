// Package rpc makes calls and replies of plain bytes, for use with any codec.
//
// [Listen] serves named methods. A handler runs on the reactor's loop ([OnLoop])
// or, if it may block, on a bounded set of workers ([OnWorker]), and answers at
// once or later from any goroutine. [Dial] returns a client that reconnects by
// itself and carries many calls at a time, answered in any order. A call's
// deadline, cancellation and trace reach its handler.
//
// No call is ever repeated. Every failure is a [*CallError], which tells whether
// the handler may have run.
package rpc
