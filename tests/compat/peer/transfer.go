package main

import (
	"slices"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
)

// transfers has the client Read the halves of a region crosswise, and Write them back straight.
func transfers(e *end) {
	const half = 3<<20 + 1
	memory := payload(1, 2*half)
	swapped := slices.Concat(memory[half:], memory[:half])
	if e.isServer() {
		notices := make(chan string, 1)
		server, err := transfer.Listen(e.reactor, []string{listenAddr}, transfer.ServerConfig{
			OnNotice: func(_ transfer.Peer, notice []byte) { notices <- string(notice) },
		})
		must(err)
		_, err = server.Publish("pages", memory, transfer.RegionConfig{Access: conn.RemoteRead | conn.RemoteWrite})
		must(err)
		announce(server.Addrs()[0])
		expectBytes([]byte(<-notices), []byte("written"))
		expectBytes(memory, swapped)
		awaitClient()
		return
	}
	client, err := transfer.Dial(e.ctx, e.reactor, []string{e.serverAddr}, transfer.ClientConfig{})
	must(err)
	remote, err := client.Open(e.ctx, "pages")
	must(err)
	local := register(make([]byte, 2*half), conn.LocalWrite)
	crosswise := []transfer.Range{{Local: half, Length: half}, {Remote: half, Length: half}}
	must(remote.Read(e.ctx, transfer.Batch{Local: local, Ranges: crosswise}).Wait())
	expectBytes(local.Bytes(), swapped)
	must(remote.Write(e.ctx, transfer.Batch{Local: local, Ranges: []transfer.Range{{Length: 2 * half}}, Notice: []byte("written")}).Wait())
}
