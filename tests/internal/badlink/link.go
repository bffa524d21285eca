// Package badlink is a network in user space, on loopback, that delays, stalls and breaks
// connections. It also gives reactors ports that only pairing can reach, so that paired
// connections run with real goroutines on a machine without a device.
package badlink

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"time"
)

const (
	// A direction holds at most queuedChunks of chunkSize.
	chunkSize    = 32 << 10
	queuedChunks = 64
)

// Conditions describe a link. The zero value is a good one.
type Conditions struct {
	// Delay is added each way.
	Delay time.Duration
	// Loss is the chance that a chunk has to be sent again. That takes Resend, and holds
	// up what follows on its connection.
	Loss   float64
	Resend time.Duration
}

// Link carries the connections of its relays and switches.
type Link struct {
	conditions Conditions
	closed     chan struct{}
	running    sync.WaitGroup

	mu        sync.Mutex
	random    *rand.Rand
	listeners []net.Listener
	sockets   map[net.Conn]struct{}
	// waiting has the queue pairs whose peers have not come yet.
	waiting map[route]*queuePair
}

// New returns a link whose losses follow from the seed.
func New(seed uint64, conditions Conditions) *Link {
	return &Link{
		conditions: conditions, closed: make(chan struct{}), random: rand.New(rand.NewPCG(seed, 0)),
		sockets: map[net.Conn]struct{}{}, waiting: map[route]*queuePair{},
	}
}

// Relay returns an address that leads to target over the link.
func (l *Link) Relay(target string) (netip.AddrPort, error) {
	return l.listen("127.0.0.1:0", func(near net.Conn) {
		far, err := net.Dial("tcp", target)
		if err != nil {
			return
		}
		defer l.track(far)()
		var directions sync.WaitGroup
		for from, to := range map[net.Conn]net.Conn{near: far, far: near} {
			directions.Go(func() {
				l.deliver(to, l.receive(from))
				_ = to.(*net.TCPConn).CloseWrite()
			})
		}
		directions.Wait()
	})
}

// Break resets every connection, and loses what is on its way.
func (l *Link) Break() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for socket := range l.sockets {
		_ = socket.(*net.TCPConn).SetLinger(0)
		_ = socket.Close()
	}
}

// Close breaks the link for good, and waits for its goroutines.
func (l *Link) Close() {
	l.mu.Lock()
	close(l.closed)
	for _, ln := range l.listeners {
		_ = ln.Close()
	}
	l.mu.Unlock()
	l.Break()
	l.running.Wait()
}

func (l *Link) listen(addr string, serve func(net.Conn)) (netip.AddrPort, error) {
	ln, err := net.Listen("tcp", addr)
	if err != nil {
		return netip.AddrPort{}, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.listeners = append(l.listeners, ln)
	l.running.Go(func() {
		for {
			socket, err := ln.Accept()
			if err != nil {
				return
			}
			l.running.Go(func() {
				defer l.track(socket)()
				serve(socket)
			})
		}
	})
	return ln.Addr().(*net.TCPAddr).AddrPort(), nil
}

// track keeps a socket within the reach of Break until it is released, which closes it.
func (l *Link) track(socket net.Conn) (release func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sockets[socket] = struct{}{}
	select {
	case <-l.closed:
		_ = socket.Close()
	default:
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.sockets, socket)
		_ = socket.Close()
	}
}

type chunk struct {
	bytes []byte
	due   time.Time
}

// receive reads until the socket ends. Its result must be given to deliver.
func (l *Link) receive(from io.Reader) <-chan chunk {
	chunks := make(chan chunk, queuedChunks)
	l.running.Go(func() {
		defer close(chunks)
		buffer := make([]byte, chunkSize)
		for {
			n, err := from.Read(buffer)
			if err != nil {
				return
			}
			chunks <- chunk{bytes.Clone(buffer[:n]), time.Now().Add(l.nextDelay())}
		}
	})
	return chunks
}

func (l *Link) nextDelay() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.random.Float64() < l.conditions.Loss {
		return l.conditions.Delay + l.conditions.Resend
	}
	return l.conditions.Delay
}

// deliver drops what a receiver that has gone does not take.
func (l *Link) deliver(to io.Writer, chunks <-chan chunk) {
	for c := range chunks {
		time.Sleep(time.Until(c.due))
		_, _ = to.Write(c.bytes)
	}
}
