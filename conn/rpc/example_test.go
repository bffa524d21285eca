//go:build linux

package rpc_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func Example() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	r, err := reactor.New(reactor.Config{Provider: iwarp.Provider{}})
	if err != nil {
		log.Panic(err)
	}
	defer r.Shutdown(ctx) //nolint:errcheck // The program is ending.

	errEmpty := &rpc.RemoteError{Code: 1, Message: "nothing to shout"}
	server, err := rpc.Listen(r, "127.0.0.1:0", rpc.ServerConfig{Methods: map[string]rpc.Handler{
		"shout": rpc.OnLoop(func(req rpc.Request) {
			if len(req.Body()) == 0 {
				_ = req.Fail(errEmpty)
				return
			}
			_ = req.Reply(bytes.ToUpper(req.Body()))
		}),
	}})
	if err != nil {
		log.Panic(err)
	}
	defer server.Close()

	client, err := rpc.Dial(ctx, r, server.Addr().String(), rpc.ClientConfig{})
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()

	reply, err := client.Call(ctx, "shout", []byte("hello"))
	fmt.Println(string(reply), err)
	_, err = client.Call(ctx, "shout", nil)
	fmt.Println(errors.Is(err, errEmpty))
	_, err = client.Call(ctx, "whisper", nil)
	fmt.Println(err)
	// Output:
	// HELLO <nil>
	// true
	// call "whisper" did not run: unknown method
}
