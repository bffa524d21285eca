package connect

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/tcpport"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// acceptPause is how long a TCP listener of our own rests after a failure.
const acceptPause = 100 * time.Millisecond

var errNotAdmitted = errors.New("the application did not admit the client")

// PlainConfig describes what a listener does with the clients that know only TCP.
type PlainConfig struct {
	Serve   func(net.Conn)
	Admit   func(netip.AddrPort) bool
	Silence time.Duration
	TLS     *tls.Config
	// Counted means that MaxConns is set, so that the end of each must be known.
	Counted bool
}

// plainClients is a listener's share of them.
type plainClients struct {
	// The loop alone sets these, before the first client comes.
	closing context.Context //nolint:containedctx // It stands for the listener's life.
	cancel  context.CancelFunc
	shared  bool
	own     *net.TCPListener

	// Listener.mu guards these. open includes the handshakes.
	open, handshakes int
}

// sharePort asks an ID that is about to listen for its plain clients, if it can have any.
func (ln *Listener) sharePort(id verbs.ID) {
	if ln.cfg.Plain == nil {
		return
	}
	p := &ln.plain
	if p.cancel == nil {
		p.closing, p.cancel = context.WithCancel(context.Background())
	}
	sharer, ok := id.(tcpport.PortSharer)
	if ok {
		p.shared = true
		sharer.SharePort(ln.cfg.Plain.Silence, ln.takeSocket)
	}
}

// listenPlain takes the TCP port where no provider has.
func (ln *Listener) listenPlain() (err error) {
	p := &ln.plain
	if ln.cfg.Plain == nil || ln.stopped || (p.shared && ln.id != nil) {
		return nil
	}
	p.own, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(ln.Addr()))
	if err != nil {
		return fmt.Errorf("take the TCP port for plain clients: %w", err)
	}
	go ln.acceptPlain(p.own)
	return nil
}

func (ln *Listener) acceptPlain(own *net.TCPListener) {
	for {
		c, err := own.AcceptTCP()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			time.Sleep(acceptPause)
		case ln.admitPlain():
			go ln.servePlain(c)
		default:
			_ = c.Close()
		}
	}
}

// stopPlain frees the TCP port, and ends the handshakes that are under way.
func (ln *Listener) stopPlain() {
	p := &ln.plain
	if p.cancel != nil {
		p.cancel()
	}
	if p.own != nil {
		_ = p.own.Close()
	}
}

// takeSocket runs on the loop.
func (ln *Listener) takeSocket(socket *os.File) {
	if !ln.admitPlain() {
		_ = socket.Close()
		return
	}
	go func() {
		c, err := net.FileConn(socket)
		_ = socket.Close()
		if err != nil {
			ln.releasePlain()
			ln.endPlainHandshake(err)
			return
		}
		tcp := c.(*net.TCPConn)
		// Package net does the same for what it accepts, and ignores a failure.
		_ = tcp.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true})
		ln.servePlain(tcp)
	}()
}

// admitPlain counts a client in, if the listener's limits allow it.
func (ln *Listener) admitPlain() bool {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if ln.closing || ln.paused || ln.connsLocked() >= ln.cfg.MaxConns || ln.handshakesLocked() >= ln.cfg.MaxHandshakes {
		ln.refused++
		return false
	}
	ln.plain.open++
	ln.plain.handshakes++
	return true
}

func (ln *Listener) connsLocked() int {
	return ln.handshakes.Len() + ln.established.Len() + ln.plain.open
}

func (ln *Listener) handshakesLocked() int {
	return ln.handshakes.Len() + ln.plain.handshakes + ln.pairings
}

func (ln *Listener) releasePlain() {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.plain.open--
}

// servePlain takes a client that has been counted in.
func (ln *Listener) servePlain(tcp *net.TCPConn) {
	var c net.Conn = tcp
	if ln.cfg.Plain.Counted {
		c = &countedConn{tcp, sync.OnceFunc(ln.releasePlain)}
	} else {
		ln.releasePlain()
	}
	on := ln.network.loop
	var failure error
	panicked := on.Isolate("the handshake of a plain client", func() { c, failure = ln.shakeHands(c) })
	err := errors.Join(failure, panicked)
	ln.endPlainHandshake(err)
	if err != nil {
		_ = c.Close()
		return
	}
	on.GuardOffLoop("the Serve of a plain client", func() { ln.cfg.Plain.Serve(c) }, func(error) { _ = c.Close() })
}

// shakeHands returns what is to be served, or after an error closed.
func (ln *Listener) shakeHands(c net.Conn) (net.Conn, error) {
	cfg := ln.cfg.Plain
	// A client that has reset its connection has no address any more.
	tcpAddr, _ := c.RemoteAddr().(*net.TCPAddr)
	remote := tcpAddr.AddrPort()
	if !remote.IsValid() || (cfg.Admit != nil && !cfg.Admit(netip.AddrPortFrom(remote.Addr().Unmap(), remote.Port()))) {
		return c, errNotAdmitted
	}
	if cfg.TLS == nil {
		return c, nil
	}
	ctx, cancel := context.WithTimeout(ln.plain.closing, ln.cfg.HandshakeTimeout)
	defer cancel()
	secured := tls.Server(c, cfg.TLS)
	err := secured.HandshakeContext(ctx)
	if err != nil {
		return c, fmt.Errorf("the TLS handshake of %v: %w", tcpAddr, err)
	}
	return secured, nil
}

func (ln *Listener) endPlainHandshake(err error) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.plain.handshakes--
	switch {
	case err == nil:
		ln.accepted++
	case ln.closing || errors.Is(err, errNotAdmitted):
		ln.refused++
	default:
		ln.network.loop.Post(func() { ln.noteInvalid(err) })
	}
}

// countedConn has a place among its listener's connections until it is closed.
type countedConn struct {
	*net.TCPConn
	release func()
}

func (c *countedConn) Close() error {
	defer c.release()
	return c.TCPConn.Close()
}
