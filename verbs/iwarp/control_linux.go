package iwarp

import (
	"net/netip"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/sock"
)

// BindWith is Bind to a known port, after control has set the socket's options.
// The provider ibv uses it to take the place of a socket that siw has lost.
func (id *streamID) BindWith(addr netip.AddrPort, control func(fd int) error) error {
	if id.state != idle {
		return id.wrongState("bind")
	}
	fd, err := sock.Open(syscall.SOCK_STREAM, addr.Addr())
	if err == nil {
		err = control(int(fd))
	}
	if err == nil {
		err = fd.SetTOS(id.tos)
	}
	if err == nil {
		err = fd.Bind(addr)
	}
	id.fd, err = fd.Unless(err)
	if err == nil {
		id.state, id.local = bound, addr
	}
	return err
}
