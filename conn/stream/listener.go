package stream

import (
	"context"
	"net"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// Listener accepts streams. It implements [net.Listener].
type Listener struct {
	ln  *conn.Listener
	cfg Config
	// arrived holds a token while the queue may have something in it.
	arrived chan struct{}
	closing chan struct{}

	mu     sync.Mutex
	queue  fifo.Queue[*Conn]
	closed bool
}

// Listen starts accepting streams at addr, which is HOST:PORT. With no host it
// listens on every device, and with port 0 on a free port. It waits for the loop.
func Listen(r *reactor.Reactor, addr string, cfg Config) (*Listener, error) {
	cfg, err := cfg.resolve()
	l := &Listener{cfg: cfg, arrived: make(chan struct{}, 1), closing: make(chan struct{})}
	if err == nil {
		cfg.Conn.OnRequest, cfg.Conn.OnOpen = l.requested, l.opened
		l.ln, err = conn.Listen(r, addr, cfg.Conn)
	}
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	return l, nil
}

// requested is OnRequest. An answer fails only if the request has timed out.
func (l *Listener) requested(r *conn.Request) {
	l.mu.Lock()
	full := l.queue.Len() >= l.cfg.AcceptQueue
	l.mu.Unlock()
	switch {
	case versionOf(r.PrivateData()) < version:
		_ = r.Reject("the listener takes only streams; dial it with package stream")
	case full:
		_ = r.RejectForNow("the listener's accept queue is full")
	default:
		_ = r.Accept(nil)
	}
}

// opened is OnOpen. Handshakes that were under way when the queue filled still
// join it; conn.Config.MaxHandshakes bounds them.
func (l *Listener) opened(under *conn.Conn) {
	c := attach(under, &l.cfg)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		under.Abort()
		return
	}
	l.queue.Push(c)
	l.announce()
	under.Reactor().Yield()
}

func (l *Listener) announce() {
	select {
	case l.arrived <- struct{}{}:
	default:
	}
}

// Accept waits for the next stream, which is a [*Conn]. It fails only when the
// listener or its reactor is closed, with an error that wraps net.ErrClosed.
func (l *Listener) Accept() (net.Conn, error) {
	for {
		select {
		case <-l.arrived:
			if c := l.take(); c != nil {
				return c, nil
			}
		case <-l.closing:
			return nil, l.opError("accept", net.ErrClosed)
		case <-l.ln.Done():
			return nil, l.opError("accept", net.ErrClosed)
		}
	}
}

func (l *Listener) take() *Conn {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.queue.Len() == 0 {
		return nil
	}
	if l.queue.Len() > 1 {
		l.announce()
	}
	return l.queue.Pop()
}

// Close stops listening, releases a blocked Accept and breaks the streams that
// were waiting for one. Accepted streams go on. It does not wait.
func (l *Listener) Close() error {
	l.mu.Lock()
	closed, waiting := l.closed, l.queue
	l.closed, l.queue = true, fifo.Queue[*Conn]{}
	l.mu.Unlock()
	if closed {
		return l.opError("close", net.ErrClosed)
	}
	close(l.closing)
	for waiting.Len() > 0 {
		waiting.Pop().conn.Abort()
	}
	return l.ln.Close()
}

// Shutdown is Close, if that has not been called, and then waits until the port
// is free and the accepted streams have delivered what was written to them. Call
// it when the server has closed them: one that is still open is cut short, and
// its peer reads an error in place of io.EOF. If ctx ends first, the rest are
// aborted.
func (l *Listener) Shutdown(ctx context.Context) error {
	_ = l.Close()
	if err := l.ln.Shutdown(ctx); err != nil {
		return l.opError("close", err)
	}
	return nil
}

// Addr returns the address listened on, as a *net.TCPAddr.
func (l *Listener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.ln.Addr()) }

func (l *Listener) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: network, Addr: l.Addr(), Err: err}
}
