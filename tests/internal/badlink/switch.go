package badlink

import (
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"sync"
)

// These are the handshake of MPA's revision 1, but for the request's private data.
const (
	mpaRequestSize = 20
	mpaReply       = "MPA ID Rep Frame\x00\x01\x00\x00"
)

// route names a queue pair and its peer by their first sequence numbers, which are random.
type route struct{ From, To uint32 }

// Switch listens at addr for the queue pairs of Providers, and returns the address that it took.
func (l *Link) Switch(addr string) (netip.AddrPort, error) { return l.listen(addr, l.serveQP) }

// serveQP answers a queue pair's dial at once, and then passes on its bytes and its end.
func (l *Link) serveQP(socket net.Conn) {
	var request struct {
		_     [mpaRequestSize]byte
		Route route
	}
	err := binary.Read(socket, binary.BigEndian, &request)
	if err != nil {
		return
	}
	_, _ = io.WriteString(socket, mpaReply)
	own := &queuePair{socket: socket}
	l.plugIn(request.Route, own)
	l.deliver(own, l.receive(socket))
	own.end()
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.waiting, request.Route)
}

func (l *Link) plugIn(r route, own *queuePair) {
	l.mu.Lock()
	peer := l.waiting[route{r.To, r.From}]
	if peer == nil {
		l.waiting[r] = own
	}
	l.mu.Unlock()
	if peer != nil {
		own.connect(peer.socket)
		peer.connect(own.socket)
	}
}

// queuePair is a writer to the peer of one.
type queuePair struct {
	socket net.Conn

	mu   sync.Mutex
	peer net.Conn
	// early has the empty Writes that a dialler sends before its peer is there.
	early []byte
	ended bool
}

func (q *queuePair) connect(peer net.Conn) {
	q.mu.Lock()
	defer q.mu.Unlock()
	_, _ = peer.Write(q.early)
	q.peer, q.early = peer, nil
	q.passOnEnd()
}

func (q *queuePair) end() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.ended = true
	q.passOnEnd()
}

func (q *queuePair) passOnEnd() {
	if q.ended && q.peer != nil {
		_ = q.peer.(*net.TCPConn).CloseWrite()
	}
}

func (q *queuePair) Write(b []byte) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.peer == nil {
		q.early = append(q.early, b...)
		return len(b), nil
	}
	return q.peer.Write(b)
}
