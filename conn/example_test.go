//go:build linux

package conn_test

import (
	"context"
	"fmt"
	"log"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func Example() {
	r, err := reactor.New(reactor.Config{Provider: iwarp.Provider{}})
	check(err)
	defer r.Close()

	ln, err := conn.Listen(r, "127.0.0.1:0", conn.Config{
		OnMessage: func(c *conn.Conn, m conn.Message) { _ = c.Send(m.Bytes()) },
	})
	check(err)
	c, err := conn.Dial(context.Background(), r, ln.Addr().String(), conn.Config{
		OnMessage: func(_ *conn.Conn, m conn.Message) { fmt.Printf("%s\n", m.Bytes()) },
	})
	check(err)

	check(c.Send([]byte("hello")))
	check(c.Close()) // The reply still comes.
	<-c.Done()
	fmt.Println(c.Err())
	// Output:
	// hello
	// <nil>
}

// A server lends memory to each peer, which fetches it without the server's help.
func ExampleConn_Read() {
	r, err := reactor.New(reactor.Config{Provider: iwarp.Provider{}})
	check(err)
	defer r.Close()

	table, err := conn.Register([]byte("one-sided"), 0)
	check(err)
	defer table.Close()
	ln, err := conn.Listen(r, "127.0.0.1:0", conn.Config{OnOpen: func(c *conn.Conn) {
		check(c.LendFunc(table.All(), conn.RemoteRead, func(w *conn.Window, err error) {
			check(err)
			descriptor, _ := w.Descriptor().MarshalBinary()
			check(c.Send(descriptor))
		}))
	}})
	check(err)

	descriptors := make(chan conn.Descriptor, 1)
	c, err := conn.Dial(context.Background(), r, ln.Addr().String(), conn.Config{OnMessage: func(_ *conn.Conn, m conn.Message) {
		var d conn.Descriptor
		check(d.UnmarshalBinary(m.Bytes()))
		descriptors <- d
	}})
	check(err)
	sink, err := conn.Register(make([]byte, 5), conn.LocalWrite)
	check(err)
	defer sink.Close()
	check(c.Read(context.Background(), <-descriptors, 4, sink.All()))
	fmt.Printf("%s\n", sink.Bytes())
	// Output: sided
}
