package iwarp

import (
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/sock"
)

// linger keeps a finished connection's socket until the peer has closed too.
// Input at a closed socket resets the connection, which would discard what the
// peer has yet to receive.
type linger struct {
	stack *stack
	fd    sock.FD
	last  []byte
	watch verbs.Watch
	timer verbs.Timer
}

// closeGracefully writes last and closes the socket.
func (s *stack) closeGracefully(fd sock.FD, last []byte) {
	if len(last) == 0 && fd.Delivered() {
		fd.Close()
		return
	}
	l := &linger{stack: s, fd: fd, last: last}
	want := l.write()
	if len(s.lingering) < maxLingering {
		l.watch, _ = s.host.Watch(int(fd), want, l.ready)
	}
	if l.watch == nil {
		l.cutShort()
		return
	}
	s.lingering[l] = struct{}{}
	l.timer = s.host.NewTimer(l.cutShort)
	l.timer.Reset(lingerTimeout)
}

// write sends the last bytes and then a FIN, and returns what to wait for.
func (l *linger) write() verbs.Readiness {
	if len(l.last) > 0 {
		n, errno := l.fd.Write(l.last)
		l.last = l.last[n:]
		if len(l.last) > 0 && (errno == 0 || errno == syscall.EAGAIN) {
			return verbs.Readable | verbs.Writable
		}
	}
	l.last = nil
	// This fails only if the peer is gone, which the next read shows.
	_ = syscall.Shutdown(int(l.fd), syscall.SHUT_WR)
	return verbs.Readable
}

func (l *linger) ready(ready verbs.Readiness) {
	if ready&verbs.Writable != 0 && l.watch.Want(l.write()) != nil {
		l.cutShort()
		return
	}
	n, errno := l.fd.Discard(inboxSize)
	if n == 0 && errno != syscall.EAGAIN {
		l.close()
	}
}

// cutShort leaves the rest to the kernel, which delivers it unless the peer
// sends more.
func (l *linger) cutShort() {
	const allInput = 1 << 30
	_, _ = l.fd.Discard(allInput)
	l.close()
}

func (l *linger) close() {
	if l.watch != nil {
		l.watch.Stop()
		l.timer.Stop()
		delete(l.stack.lingering, l)
	}
	l.fd.Close()
}
