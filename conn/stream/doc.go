// Package stream is [net.Listener] and [net.Conn] over RDMA, so that gRPC,
// net/http, crypto/tls and anything else written for TCP runs on it unchanged:
//
//	r, err := reactor.New(reactor.Config{})
//	ln, err := stream.Listen(r, ":7471", stream.Config{}) // was net.Listen
//	c, err := stream.Dial(ctx, r, "server:7471", stream.Config{}) // was net.Dial
//
// A [Dialer] fits where a net.Dialer is wanted. Both ends use this package, unless
// Config.PlainTCP or Dialer.FallBack lets one of them use plain TCP.
//
// Addresses are *net.TCPAddr, and errors are *net.OpError or io.EOF. Read returns
// io.EOF only after all that the peer wrote before its Close or CloseWrite; a
// connection that broke gives an error that matches syscall.ECONNRESET.
//
// What was written before [Conn.Close] returned nil arrives, even if the process
// then exits. A reactor's Drain does the same for all its streams.
//
// Every method may be called from any goroutine. Those that wait, such as Read,
// Write and Accept, must not be called in a reactor's callback.
package stream
