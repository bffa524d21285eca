package secure

import (
	"net"
	"net/netip"
	"syscall"
	"time"
)

// errWouldBlock is temporary, so crypto/tls does not count it as a failure.
var errWouldBlock net.Error = syscall.EAGAIN

// pipe is the net.Conn beneath crypto/tls. It reads from in and appends to out.
type pipe struct {
	in, out []byte
	// wait gets more for in. It is nil after the handshake.
	wait          func() ([]byte, error)
	local, remote netip.AddrPort
}

func (p *pipe) Read(b []byte) (n int, err error) {
	for len(p.in) == 0 {
		if p.wait == nil {
			return 0, errWouldBlock
		}
		p.in, err = p.wait()
		if err != nil {
			return 0, err
		}
	}
	n = copy(b, p.in)
	p.in = p.in[n:]
	return n, nil
}

func (p *pipe) Write(b []byte) (int, error) {
	p.out = append(p.out, b...)
	return len(b), nil
}

func (p *pipe) takeOut() (out []byte) {
	out, p.out = p.out, nil
	return out
}

func (p *pipe) LocalAddr() net.Addr            { return net.TCPAddrFromAddrPort(p.local) }
func (p *pipe) RemoteAddr() net.Addr           { return net.TCPAddrFromAddrPort(p.remote) }
func (*pipe) Close() error                     { return nil }
func (*pipe) SetDeadline(time.Time) error      { return nil }
func (*pipe) SetReadDeadline(time.Time) error  { return nil }
func (*pipe) SetWriteDeadline(time.Time) error { return nil }
