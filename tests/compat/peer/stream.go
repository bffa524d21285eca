package main

import (
	"io"
	"net"
	"slices"

	"github.com/rdmareactor/rdmareactor/conn/stream"
)

// streams has the client write and half-close, and the server answer and close.
func streams(e *end) {
	ours, theirs := e.seeds()
	const size = 6 << 20
	write := func(c net.Conn) {
		data := payload(ours, size)
		for _, part := range []struct{ bytes, each int }{{100, 1}, {200_000, 5000}, {size - 200_100, 2 << 20}} {
			for chunk := range slices.Chunk(data[:part.bytes], part.each) {
				_, err := c.Write(chunk)
				must(err)
			}
			data = data[part.bytes:]
		}
	}
	read := func(c net.Conn) {
		got, err := io.ReadAll(c)
		must(err)
		expectBytes(got, payload(theirs, size))
	}
	if e.isServer() {
		ln, err := stream.Listen(e.reactor, listenAddr, stream.Config{})
		must(err)
		announce(ln.Addr())
		c, err := ln.Accept()
		must(err)
		read(c)
		write(c)
		must(c.(*stream.Conn).Shutdown(e.ctx))
		return
	}
	c, err := stream.Dial(e.ctx, e.reactor, e.serverAddr, stream.Config{ReadBuffer: 16 << 10})
	must(err)
	write(c)
	must(c.CloseWrite())
	read(c)
	must(c.Shutdown(e.ctx))
}
