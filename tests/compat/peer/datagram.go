package main

import (
	"bytes"
	"net/netip"

	"github.com/rdmareactor/rdmareactor/conn/datagram"
)

// datagrams has the server echo what is sent to it and to a group, until it gets
// an empty datagram. With one in flight, loopback drops none.
func datagrams(e *end) {
	echoes := make(chan []byte, 2)
	endpoint, err := datagram.Open(e.ctx, e.reactor, listenAddr, datagram.Config{
		OnMessage: func(endpoint *datagram.Endpoint, m datagram.Message) {
			if !e.isServer() {
				echoes <- bytes.Clone(m.Bytes())
				return
			}
			must(endpoint.Send(m.From(), m.Bytes()))
			if len(m.Bytes()) == 0 {
				must(endpoint.Close())
			}
		},
	})
	must(err)
	// The group is named after the server's port, so that runs do not hear each other.
	join := func(server netip.AddrPort) datagram.Peer {
		group, err := endpoint.Join(e.ctx, netip.AddrFrom4([4]byte{239, 254, byte(server.Port() >> 8), byte(server.Port())}))
		must(err)
		return group
	}
	if e.isServer() {
		join(endpoint.Addr())
		announce(endpoint.Addr())
		<-endpoint.Done()
		must(endpoint.Err())
		return
	}
	must(endpoint.Send(join(netip.MustParseAddrPort(e.serverAddr)), []byte("to all")))
	expectBytes(<-echoes, []byte("to all"))
	// A member also hears itself.
	expectBytes(<-echoes, []byte("to all"))

	server, err := endpoint.Resolve(e.ctx, e.serverAddr)
	must(err)
	for _, size := range []int{1, 100, endpoint.MTU(), 0} {
		must(endpoint.Send(server, payload(size, size)))
		expectBytes(<-echoes, payload(size, size))
	}
}
