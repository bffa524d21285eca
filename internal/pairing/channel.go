package pairing

import (
	"net/netip"

	"github.com/rdmareactor/rdmareactor/internal/tcpport"
)

// channel carries messages over a socket. Its handler changes as the handshake goes on.
type channel struct {
	socket  tcpport.Socket
	handler handler
	// partial holds the bytes of a message that is not whole yet.
	partial []byte
}

type handler interface {
	// handle gets a body that is valid during the call. An error closes the channel.
	handle(k kind, body []byte) error
	// ended says why the channel has closed by itself.
	ended(err error)
}

// Received implements tcpport.SocketReceiver.
func (c *channel) Received(b []byte) {
	c.partial = append(c.partial, b...)
	for c.socket != nil {
		k, body, rest, err := nextFrame(c.partial)
		if err == nil && k == 0 {
			return
		}
		c.partial = append([]byte(nil), rest...)
		if err == nil {
			err = c.handler.handle(k, body)
		}
		if err != nil {
			c.Ended(err)
		}
	}
}

// Ended implements tcpport.SocketReceiver.
func (c *channel) Ended(err error) {
	if c.socket != nil {
		c.close()
		c.handler.ended(err)
	}
}

// send leaves a failure to the socket's end, which follows it.
func (c *channel) send(k kind, body []byte) {
	if c.socket != nil {
		_ = c.socket.Send(frame(k, body))
	}
}

func (c *channel) close() {
	if c.socket != nil {
		c.socket.Close()
	}
	c.socket, c.partial = nil, nil
}

// withoutZone gives an address the form in which two hosts can compare it.
func withoutZone(a netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(a.Addr().Unmap().WithZone(""), a.Port())
}
