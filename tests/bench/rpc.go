//go:build linux

package main

import (
	"context"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn/rpc"
)

func serveRPC(j job) (string, error) {
	r, err := j.reactor()
	if err != nil {
		return "", err
	}
	server, err := rpc.Listen(r, j.listenAddr(), rpc.ServerConfig{Methods: map[string]rpc.Handler{
		"echo": rpc.OnLoop(func(request rpc.Request) { _ = request.Reply(request.Body()) }),
	}})
	if err != nil {
		return "", err
	}
	return server.Addr().String(), nil
}

func driveRPC(j job) (outcome, error) {
	r, err := j.reactor()
	if err != nil {
		return outcome{}, err
	}
	client, err := rpc.Dial(context.Background(), r, j.Addr, rpc.ClientConfig{})
	if err != nil {
		return outcome{}, err
	}
	body := make([]byte, j.Size)
	return newMeter().repeat(j.Width, func() error {
		reply, err := client.Call(context.Background(), "echo", body)
		if err == nil && len(reply) != j.Size {
			return fmt.Errorf("a reply has %d bytes", len(reply))
		}
		return err
	}).measure(j)
}
