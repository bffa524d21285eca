// Package valkey dials Valkey's RDMA transport and returns a [net.Conn], for clients
// such as go-redis and valkey-go:
//
//	dialer := &valkey.Dialer{Reactor: r}
//	redis.NewClient(&redis.Options{Addr: addr, Dialer: dialer.DialContext})
//	valkeygo.NewClient(valkeygo.ClientOption{InitAddress: addrs, DialCtxFn: dialer.DialWithOptions})
//
// The transport needs a device with immediate data, such as InfiniBand or RoCE. Where RDMA
// does not reach the server, a [Dialer] uses plain TCP and logs why. The package carries
// bytes, and parses no commands.
//
// Every method may be called from any goroutine. The dials, Read, Write and Close wait,
// and so must not be called in a reactor's callback.
package valkey
