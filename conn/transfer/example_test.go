//go:build linux

package transfer_test

import (
	"context"
	"fmt"
	"log"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func Example() {
	ctx := context.Background()
	r := must(reactor.New(reactor.Config{Provider: iwarp.Provider{}}))
	defer r.Close()

	// A real server has an address for each adapter.
	server := must(transfer.Listen(r, []string{"127.0.0.1:0", "127.0.0.1:0"}, transfer.ServerConfig{
		OnNotice: func(_ transfer.Peer, notice []byte) { fmt.Printf("server: %s\n", notice) },
	}))
	must(server.Publish("pages", []byte("one two three"), transfer.RegionConfig{Access: conn.RemoteRead}))

	addrs := server.Addrs()
	client := must(transfer.Dial(ctx, r, []string{addrs[0].String(), addrs[1].String()}, transfer.ClientConfig{}))
	pages := must(client.Open(ctx, "pages"))
	local := must(conn.Register(make([]byte, 9), conn.LocalWrite))
	defer local.Close()

	err := pages.Read(ctx, transfer.Batch{
		Local:  local,
		Ranges: []transfer.Range{{Local: 0, Remote: 4, Length: 4}, {Local: 4, Remote: 8, Length: 5}},
		Notice: []byte("I have them"),
	}).Wait()
	fmt.Printf("client: %s, %v\n", local.Bytes(), err)
	// Output:
	// server: I have them
	// client: two three, <nil>
}
