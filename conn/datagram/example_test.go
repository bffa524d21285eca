//go:build linux

package datagram_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"

	"github.com/rdmareactor/rdmareactor/conn/datagram"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func Example() {
	ctx := context.Background()
	r, err := reactor.New(reactor.Config{Provider: iwarp.Provider{}})
	check(err)
	defer r.Close()

	server, err := datagram.Open(ctx, r, "127.0.0.1:0", datagram.Config{
		OnMessage: func(e *datagram.Endpoint, m datagram.Message) { _ = e.Send(m.From(), m.Bytes()) },
	})
	check(err)
	client, err := datagram.Open(ctx, r, "127.0.0.1:0", datagram.Config{
		OnMessage: func(e *datagram.Endpoint, m datagram.Message) {
			fmt.Printf("%s from %v\n", m.Bytes(), m.From().IP())
			_ = e.Close()
		},
	})
	check(err)

	peer, err := client.Resolve(ctx, server.Addr().String())
	check(err)
	check(client.Send(peer, []byte("hello")))
	<-client.Done()
	// Output: hello from 127.0.0.1
}

func ExampleEndpoint_Join() {
	ctx := context.Background()
	r, err := reactor.New(reactor.Config{Provider: iwarp.Provider{}})
	check(err)
	defer r.Close()

	e, err := datagram.Open(ctx, r, "127.0.0.1:0", datagram.Config{
		OnMessage: func(e *datagram.Endpoint, m datagram.Message) {
			fmt.Printf("%s\n", m.Bytes())
			_ = e.Close()
		},
	})
	check(err)
	everyone, err := e.Join(ctx, netip.MustParseAddr("239.255.74.1"))
	check(err)
	check(e.Send(everyone, []byte("a member receives itself")))
	<-e.Done()
	// Output: a member receives itself
}
