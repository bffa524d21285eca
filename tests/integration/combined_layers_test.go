//go:build linux

package integration

import (
	"io"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	roundtrip "github.com/rdmareactor/rdmareactor/tests/internal/echo"
)

const maxSize = 150_000

// layers start a server and its client, which end with their reactors.
var layers = map[string]func(*setup) (roundtrip.Func, error){
	"messages": messages, "streams": streams, "calls": calls, "gRPC": nativeGRPC, "transfers": transfers,
}

func messages(s *setup) (roundtrip.Func, error) {
	s.serverCfg.OnMessage = bed.Echo
	p := bed.ConnectOn(s.t, s.client, s.server, s.clientCfg, s.serverCfg)
	info := p.Client.Info()
	if info.Resumable != (s.clientCfg.Resume > 0) || (info.TLS == nil) != (s.clientCfg.TLS == nil) {
		s.t.Errorf("the connection is %+v", info)
	}
	s.t.Cleanup(func() { p.Finish(s.t) })
	return func(b []byte) ([]byte, error) {
		bed.Must(s.t, p.Client.Send(b))
		return bed.Receive(s.t, p.Client.Messages), nil
	}, nil
}

func streams(s *setup) (roundtrip.Func, error) {
	ln, err := stream.Listen(s.server, testenv.HostPort(0), stream.Config{Conn: s.serverCfg})
	if err != nil {
		return nil, err
	}
	go func() {
		c, err := ln.Accept()
		if err == nil {
			_, _ = io.Copy(c, c)
		}
	}()
	c, err := stream.Dial(bed.Context(s.t), s.client, ln.Addr().String(), stream.Config{Conn: s.clientCfg})
	return func(b []byte) ([]byte, error) { return roundtrip.Stream(c, b) }, err
}

func calls(s *setup) (roundtrip.Func, error) {
	server, err := rpc.Listen(s.server, testenv.HostPort(0), rpc.ServerConfig{Conn: s.serverCfg, Methods: map[string]rpc.Handler{
		"echo": rpc.OnWorker(func(r rpc.Request) { _ = r.Reply(r.Body()) }),
	}})
	if err != nil {
		return nil, err
	}
	client, err := rpc.Dial(bed.Context(s.t), s.client, server.Addr().String(), rpc.ClientConfig{Conn: s.clientCfg})
	return func(b []byte) ([]byte, error) { return client.Call(bed.Context(s.t), "echo", b) }, err
}

func nativeGRPC(s *setup) (roundtrip.Func, error) {
	server := rdmagrpc.NewServer(rdmagrpc.ServerConfig{Conn: s.serverCfg})
	roundtrip.RegisterGRPC(server)
	err := server.Listen(s.server, testenv.HostPort(0))
	if err != nil {
		return nil, err
	}
	client, err := rdmagrpc.Dial(bed.Context(s.t), s.client, server.Addr().String(), rdmagrpc.ClientConfig{Conn: s.clientCfg})
	return func(b []byte) ([]byte, error) { return roundtrip.GRPC(bed.Context(s.t), client, b) }, err
}

func transfers(s *setup) (roundtrip.Func, error) {
	server, err := transfer.Listen(s.server, []string{testenv.HostPort(0)}, transfer.ServerConfig{Conn: s.serverCfg})
	if err != nil {
		return nil, err
	}
	_, err = server.Publish("memory", make([]byte, maxSize), transfer.RegionConfig{Access: conn.RemoteRead | conn.RemoteWrite})
	bed.Must(s.t, err)
	client, err := transfer.Dial(bed.Context(s.t), s.client, []string{server.Addrs()[0].String()}, transfer.ClientConfig{Conn: s.clientCfg})
	bed.Must(s.t, err)
	remote, err := client.Open(bed.Context(s.t), "memory")
	local := bed.Register(s.t, make([]byte, 2*maxSize), conn.LocalWrite)
	return func(b []byte) ([]byte, error) {
		got, err := roundtrip.Transfer(bed.Context(s.t), remote, local, b)
		link := client.Links()[0]
		if s.clientCfg.TLS != nil && link.BytesCopied != link.BytesRead+link.BytesWritten {
			s.t.Errorf("some bytes went past TLS: %+v", link)
		}
		return got, err
	}, err
}
