//go:build linux

package stream_test

import (
	"fmt"
	"io"
	"log"
	"net/http"

	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// An HTTP server and client, both on RDMA.
func Example() {
	r, err := reactor.New(reactor.Config{Provider: iwarp.Provider{}})
	check(err)
	defer r.Close()

	ln, err := stream.Listen(r, "127.0.0.1:0", stream.Config{})
	check(err)
	server := http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "hello over RDMA")
	})}
	go func() { _ = server.Serve(ln) }()
	defer server.Close()

	client := http.Client{Transport: &http.Transport{DialContext: stream.Dialer{Reactor: r}.DialContext}}
	response, err := client.Get("http://" + ln.Addr().String())
	check(err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	check(err)
	fmt.Printf("%s\n", body)
	// Output: hello over RDMA
}
