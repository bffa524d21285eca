//go:build linux

package transfer_test

import (
	"net"
	"sync"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/testbed"
)

// proxy stands in a link of the embedded provider. While frozen it holds all that it is
// sent, the end of a stream included, as a network that has gone quiet may.
type proxy struct {
	listener net.Listener
	running  sync.WaitGroup

	mu     sync.Mutex
	thawed sync.Cond
	// These freeze the two directions.
	requests, answers bool
	// largest, if not zero, stops a direction for good at the first longer write.
	largest int
	// held counts the bytes on their way to the server.
	held    int
	sockets map[net.Conn]bool
}

func newProxy(t testing.TB, target string) *proxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	testbed.Must(t, err)
	p := &proxy{listener: listener, sockets: map[net.Conn]bool{}}
	p.thawed.L = &p.mu
	accepting := make(chan struct{})
	go func() {
		defer close(accepting)
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			p.join(client, target)
		}
	}()
	t.Cleanup(func() {
		_ = listener.Close()
		<-accepting
		p.reset()
		p.thaw()
		p.running.Wait()
	})
	return p
}

func (p *proxy) addr() string { return p.listener.Addr().String() }

func (p *proxy) join(client net.Conn, target string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.requests || p.answers {
		_ = client.Close()
		return
	}
	server, err := net.Dial("tcp", target)
	if err != nil {
		_ = client.Close()
		return
	}
	p.sockets[client], p.sockets[server] = true, true
	p.running.Go(func() {
		var directions sync.WaitGroup
		directions.Go(func() { p.forward(server, client, &p.requests, &p.held) })
		directions.Go(func() { p.forward(client, server, &p.answers, new(int)) })
		directions.Wait()
		_, _ = client.Close(), server.Close()
		p.locked(func() {
			delete(p.sockets, client)
			delete(p.sockets, server)
		})
	})
}

func (p *proxy) forward(to, from net.Conn, frozen *bool, held *int) {
	chunks := make(chan []byte, 4096)
	go func() {
		defer close(chunks)
		buffer := make([]byte, 64<<10)
		for n, err := from.Read(buffer); err == nil; n, err = from.Read(buffer) {
			p.locked(func() { *held += n })
			chunks <- append([]byte(nil), buffer[:n]...)
		}
	}()
	for more, stopped := true, false; more; {
		var chunk []byte
		chunk, more = <-chunks
		p.locked(func() {
			for *frozen {
				p.thawed.Wait()
			}
			*held -= len(chunk)
			stopped = stopped || (p.largest > 0 && len(chunk) > p.largest)
		})
		if !stopped {
			_, _ = to.Write(chunk)
		}
	}
	_ = to.(*net.TCPConn).CloseWrite()
}

func (p *proxy) locked(act func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	act()
}

func (p *proxy) freeze() { p.locked(func() { p.requests, p.answers = true, true }) }

func (p *proxy) thaw() {
	p.locked(func() { p.requests, p.answers = false, false })
	p.thawed.Broadcast()
}

// thawAndDrain returns when the server has closed the connections that were frozen,
// and so has read all that it ever will of them. The client must have given them up.
func (p *proxy) thawAndDrain(t testing.TB) {
	t.Helper()
	var old []net.Conn
	p.locked(func() {
		for socket := range p.sockets {
			old = append(old, socket)
		}
	})
	p.thaw()
	for _, socket := range old {
		testbed.Until(t, "the frozen connection has ended", func() (gone bool) {
			p.locked(func() { gone = !p.sockets[socket] })
			return gone
		})
	}
}

// reset ends the connections.
func (p *proxy) reset() {
	p.locked(func() {
		for socket := range p.sockets {
			_ = socket.Close()
		}
	})
}
