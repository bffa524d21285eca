package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func showRoute(ctx context.Context, r *reactor.Reactor, to string, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	route, err := conn.FindRoute(ctx, r, to, conn.Config{HandshakeTimeout: timeout})
	failure, ok := errors.AsType[*conn.DialError](err)
	if ok {
		return fmt.Errorf("no route: %s failed: %w", step(failure), err)
	} else if err != nil {
		return err
	}
	_, err = fmt.Printf("destination  %v\nprovider     %s\ndevice       %s (%s)\nport         %d\nsource       %v\npath MTU     %d\n",
		route.Destination, r.Provider(), route.Device, route.Transport, route.Port, route.Source, route.MTU)
	return err
}

func step(failure *conn.DialError) string {
	switch {
	case errors.As(failure, new(*net.DNSError)):
		return "looking up the name"
	case failure.State == fsm.ResolvingRoute:
		return "resolving the path from the device to the peer"
	}
	return "resolving the address to a device"
}
