package verbstest_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net/netip"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

func ExampleFabric() {
	fabric := verbstest.NewFabric(1)
	start := func(addr string) (*verbstest.Node, *reactor.Reactor) {
		node := fabric.AddNode(verbs.RoCE, netip.MustParseAddr(addr))
		r, err := reactor.New(reactor.Config{Provider: node.Provider(), Logger: slog.New(slog.DiscardHandler)})
		if err != nil {
			log.Fatal(err)
		}
		return node, r
	}
	serverNode, server := start("192.0.2.1")
	_, client := start("192.0.2.2")
	_, err := conn.Listen(server, "192.0.2.1:7471", conn.Config{})
	if err != nil {
		log.Fatal(err)
	}
	_, err = conn.Dial(context.Background(), client, "192.0.2.1:7471", conn.Config{
		Reconnect: true,
		OnOpen:    func(*conn.Conn) { fmt.Println("open") },
		OnClose:   func(_ *conn.Conn, err error) { fmt.Println("closed; silence:", errors.Is(err, conn.ErrPeerSilent)) },
	})
	if err != nil {
		log.Fatal(err)
	}

	serverNode.Freeze()
	fabric.Advance(time.Minute)
	serverNode.Thaw()
	fabric.Advance(time.Minute)

	client.Close()
	server.Close()
	fabric.Advance(time.Minute)
	fmt.Println("all returned:", fabric.Live() == verbstest.Resources{}, "breaches:", fabric.Err())
	// Output:
	// open
	// closed; silence: true
	// open
	// closed; silence: false
	// all returned: true breaches: <nil>
}
