// Package datagram sends and receives unreliable RDMA datagrams, to one peer or
// to a multicast group.
//
// [Open] makes an [Endpoint] at one address of one device. A destination is a
// [Peer], which comes from [Endpoint.Resolve], [Endpoint.Join] or a received
// [Message]. A datagram carries at most [Endpoint.MTU] bytes, and may be lost,
// repeated or overtaken.
//
// The callbacks of [Config] run on the reactor's loop, one at a time, and must not
// block. Every method may be called from any goroutine; those that take a context
// wait, and so must not be called in a callback, where each has a form that does
// not wait.
//
// The embedded provider carries datagrams over UDP, and they reach only the
// embedded provider. On a device without datagrams, such as a kernel's iWARP
// device, Open returns an error that wraps errors.ErrUnsupported.
package datagram
