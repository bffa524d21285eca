package main

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// dialer connects over RDMA, or else over TCP. gRPC calls it again whenever a
// connection is lost, so a server that has come back is tried over RDMA first.
type dialer struct {
	// reactor is nil on a machine whose RDMA cannot be used.
	reactor *reactor.Reactor
	budget  time.Duration
	// tcp maps each server's RDMA address to its TCP one.
	tcp map[string]string
}

func (d *dialer) dial(ctx context.Context, addr string) (net.Conn, error) {
	if d.reactor == nil {
		return d.dialTCP(ctx, addr)
	}
	limited, cancel := context.WithTimeout(ctx, d.budget)
	defer cancel()
	rdma, rdmaErr := stream.Dial(limited, d.reactor, addr, stream.Config{})
	if rdmaErr == nil {
		return labelled{rdma, "RDMA"}, nil
	}
	tcp, tcpErr := d.dialTCP(ctx, addr)
	if tcpErr != nil {
		return nil, errors.Join(rdmaErr, tcpErr)
	}
	// A quiet fallback would look healthy, and be slow for ever.
	cmdline.Warnf("falling back to TCP at %s: %v", d.tcp[addr], rdmaErr)
	return tcp, nil
}

func (d *dialer) dialTCP(ctx context.Context, addr string) (net.Conn, error) {
	c, err := new(net.Dialer).DialContext(ctx, "tcp", d.tcp[addr])
	if err != nil {
		return nil, err
	}
	return labelled{c, "TCP"}, nil
}

// labelled is a connection whose remote address, which gRPC reports for each
// call, also names the transport.
type labelled struct {
	net.Conn
	transport string
}

func (c labelled) RemoteAddr() net.Addr { return labelledAddr{c.Conn.RemoteAddr(), c.transport} }

type labelledAddr struct {
	net.Addr
	transport string
}

func (a labelledAddr) String() string { return a.Addr.String() + " over " + a.transport }
