// Package conn makes reliable RDMA connections that carry messages.
//
// [Listen] and [Dial] take a reactor and a [Config] of callbacks. The callbacks
// run on the reactor's loop, one at a time, and must not block. Every method here
// may be called from any goroutine; those that take a context wait, and so must
// not be called in a callback, where each has a form that does not wait.
//
// A managed connection, the default, has flow control, heartbeats, messages of
// up to 64 MiB and a graceful close. Messages arrive in order and at most once;
// after a failure nothing is replayed. A raw connection ([Config].Raw) adds
// nothing to the wire, for talking to other RDMA programs.
//
// Memory given to [Register] can be sent without copying, and read or written by
// a peer: see [Conn.Post], [Conn.Describe] and [Conn.Lend].
package conn
