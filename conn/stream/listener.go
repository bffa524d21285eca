package stream

import (
	"container/list"
	"crypto/tls"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// Listener accepts streams. It implements [net.Listener].
type Listener struct {
	ln     *conn.Listener
	cfg    Config
	engine *engine.Engine
	// element is the listener's among its reactor's members. The loop alone uses it.
	element *list.Element
	// finished is closed when the listener has stopped and its streams have all ended.
	finished chan struct{}

	mu sync.Mutex
	// changed wakes Accept.
	changed sync.Cond
	queue   fifo.Queue[net.Conn]
	// streams has those that a shutdown must wait for, on any reactor.
	streams map[*Conn]struct{}
	// opening estimates the handshakes that have been admitted and have not ended. The
	// last of them began at admitted.
	opening  int
	admitted time.Time
	// stopped means that no stream joins the queue any more.
	draining, stopped, closed bool
	// loss is the first thing that a shutdown has lost.
	loss error
}

// Listen starts accepting streams at addr, which is HOST:PORT. With no host it
// listens on every device, and with port 0 on a free port. It waits for the loop.
func Listen(r *reactor.Reactor, addr string, cfg Config) (*Listener, error) {
	cfg, err := cfg.resolve()
	l := &Listener{cfg: cfg, engine: (*engine.Engine)(r), finished: make(chan struct{}), streams: map[*Conn]struct{}{}}
	l.changed.L = &l.mu
	if cfg.PlainTCP {
		cfg.Conn.Plain = &conn.PlainConfig{Admit: l.admitPlain, Serve: l.enqueuePlain, SilentAfter: cfg.SilentAfter}
	}
	if err == nil {
		cfg.Conn.OnRequest, cfg.Conn.OnOpen = l.requested, l.opened
		l.ln, err = conn.Listen(r, addr, cfg.Conn)
	}
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	if !l.engine.Loop().Post(l.join) {
		l.stop()
	}
	return l, nil
}

// requested is OnRequest. An answer fails only if the request has timed out.
func (l *Listener) requested(r *conn.Request) {
	_, err := parseGreeting(r.PrivateData())
	switch {
	case versionOf(r.PrivateData()) == 0:
		_ = r.Reject("the listener takes only streams; dial it with package stream")
	case err != nil:
		_ = r.Reject(err.Error())
	case l.admit():
		_ = r.Accept(nil)
	default:
		_ = r.RejectForNow("the listener's accept queue is full")
	}
}

func (l *Listener) admit() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.queue.Len() >= l.cfg.AcceptQueue {
		return false
	}
	// Nothing tells us of a handshake that fails, so old ones are forgotten.
	if time.Since(l.admitted) > quietTime {
		l.opening = 0
	}
	l.opening++
	l.admitted = time.Now()
	return true
}

// opened is OnOpen. Handshakes that were under way when the queue filled still
// join it; conn.Config.MaxHandshakes bounds them.
func (l *Listener) opened(under *conn.Conn) {
	c := attach(under, &l.cfg, l)
	c.queued.Store(true)
	c.join()
	queued, draining := l.enqueue(c)
	if !queued {
		c.abort()
	} else if draining {
		c.beginDrain()
	}
	under.Reactor().Yield()
}

func (l *Listener) enqueue(c *Conn) (queued, draining bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stopped {
		return false, false
	}
	l.streams[c] = struct{}{}
	l.queue.Push(c)
	l.changed.Signal()
	l.opening = max(0, l.opening-1)
	if l.draining && l.opening == 0 {
		l.stopLocked()
	}
	return true, l.draining
}

func (l *Listener) admitPlain(netip.AddrPort) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.queue.Len() < l.cfg.AcceptQueue
}

func (l *Listener) enqueuePlain(c net.Conn) {
	l.mu.Lock()
	stopped := l.stopped
	if !stopped {
		l.queue.Push(c)
		l.changed.Signal()
	}
	l.mu.Unlock()
	if stopped {
		_ = c.Close()
	}
}

// Accept waits for the next stream, which is a [*Conn], or with Config.PlainTCP for the
// next client of either kind. It fails only when the listener or its reactor is closed,
// with an error that wraps net.ErrClosed. During a shutdown it first returns those that
// were already waiting.
func (l *Listener) Accept() (net.Conn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.queue.Len() == 0 {
		if l.stopped {
			return nil, l.opError("accept", net.ErrClosed)
		}
		l.changed.Wait()
	}
	c := l.queue.Pop()
	stream, ok := c.(*Conn)
	if ok {
		stream.queued.Store(false)
	}
	return c, nil
}

// Close stops listening, releases a blocked Accept and breaks the streams that
// were waiting for one. Accepted streams go on. It does not wait.
func (l *Listener) Close() error {
	l.mu.Lock()
	closed := l.closed
	l.closed = true
	l.mu.Unlock()
	if closed {
		return l.opError("close", net.ErrClosed)
	}
	l.abandon()
	return nil
}

// abandon stops the listener, and breaks the streams in its queue.
func (l *Listener) abandon() {
	_ = l.ln.Close()
	l.mu.Lock()
	waiting := l.queue
	l.queue = fifo.Queue[net.Conn]{}
	l.stopLocked()
	l.mu.Unlock()
	for waiting.Len() > 0 {
		switch c := waiting.Pop().(type) {
		case *Conn:
			c.abort()
		case *tls.Conn:
			// Its own Close writes, and may wait.
			_ = c.NetConn().Close()
		default:
			_ = c.Close()
		}
	}
}

// Addr returns the address listened on, as a *net.TCPAddr.
func (l *Listener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.ln.Addr()) }

func (l *Listener) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: network, Addr: l.Addr(), Err: err}
}
