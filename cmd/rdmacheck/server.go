package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/hostcheck"
)

// What clients can make a server hold.
const (
	// maxSessions counts the connections other than pings. Each may have one piece
	// of scratch memory, or large messages under way.
	maxSessions = 16
	maxConns    = 1024
	maxBacklog  = 256 << 10
	// lifetime ends a connection that a client has forgotten.
	lifetime = 30 * time.Minute
	// closeLimit is how long clients get to close when the server stops.
	closeLimit = time.Second
)

// server answers clients over RDMA and, on the next port, over TCP.
type server struct {
	*host
	rdma *conn.Listener
	tcp  net.Listener
	log  io.Writer

	// sessions has an element for each one that is open.
	sessions chan struct{}
	// conns maps the id in each connection's hello to the *conn.Conn.
	conns sync.Map
	// current describes the host, as it was at most a few seconds ago.
	current hostCache

	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
}

func runServer(ctx context.Context, s settings) error {
	rep := newReport(io.Discard)
	h, ok := openHost(ctx, s)
	rep.add(sectionLocal, h.rows...)
	var srv *server
	if ok {
		srv, ok = startServer(ctx, h, rep, os.Stdout)
	}
	rep.writeRows(os.Stdout)
	if !ok {
		return rep.err()
	}
	at := srv.listening()
	fmt.Printf("listening on %v\n", at)
	where := "On the other host"
	ip := srv.rdma.Addr().Addr()
	if ip.IsUnspecified() {
		at.host = "THIS-HOST"
	} else if ip.IsLoopback() {
		where = "No other host can reach a loopback address. On this one"
	}
	fmt.Printf("TCP takes port %d. Anyone who reaches it can read the table above, and borrow up to %s of scratch memory in all.\n",
		at.tcp().port, hostcheck.Size(maxSessions*scratchSize))
	fmt.Printf("%s, run: rdmacheck client -addr %v\n", where, at)
	select {
	case <-ctx.Done():
		return srv.close()
	case <-srv.rdma.Done():
		return errors.Join(errors.New("the listener has ended"), srv.close())
	}
}

// startServer takes over h. If it fails, it says why in the report.
func startServer(ctx context.Context, h *host, rep *report, log io.Writer) (*server, bool) {
	s := &server{host: h, log: log, sessions: make(chan struct{}, maxSessions)}
	s.ctx, s.stop = context.WithCancel(context.Background())
	err := s.await(ctx, 0, s.listen)
	local, _ := netip.ParseAddr(h.addr.host)
	if err == nil {
		local = s.rdma.Addr().Addr()
	}
	// A listener starts even on an interface that is down, and hears nothing.
	down, ok := hostcheck.DownInterface(local)
	switch {
	case ok:
		rep.add(sectionLocal, findingRow(down, statusFail))
	case err != nil:
		rep.add(sectionLocal, row{Name: "listen", Status: statusFail, Detail: err.Error(), Advice: s.listenAdvice(err)})
	default:
		s.running.Go(s.acceptTCP)
		return s, true
	}
	_ = s.close()
	return nil, false
}

func (s *server) listenAdvice(err error) string {
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return "the server needs the port and the next one; give -addr another"
	case errors.Is(err, syscall.EACCES):
		return "give -addr a port from 1024 on"
	}
	return "give -addr an address of this host's RDMA interface; `rdma link` names the interface, and `ip addr` its addresses"
}

// listen takes two ports in a row. If they may be any, it looks for a free pair.
func (s *server) listen(ctx context.Context) (err error) {
	const tries = 20
	for range tries {
		s.rdma, err = s.listenRDMA(ctx)
		if err != nil {
			return err
		}
		err = syscall.EADDRINUSE
		if s.listening().port < math.MaxUint16 {
			at := s.listening().tcp()
			if s.addr.host == "" {
				at.host = ""
			}
			s.tcp, err = net.Listen("tcp", at.String())
		}
		if err == nil || s.addr.port != 0 {
			break
		}
		_ = s.rdma.Close()
	}
	return err
}

func (s *server) listenRDMA(ctx context.Context) (*conn.Listener, error) {
	var (
		ln      *conn.Listener
		failure error
		done    = make(chan struct{})
	)
	err := conn.ListenFunc(s.r, s.addr.String(), conn.Config{
		OnRequest: s.onRequest, OnOpen: s.onOpen, OnMessage: onMessage, PrivateData: []byte(greeting),
		MaxConns: maxConns, MaxBacklog: maxBacklog, HandshakeTimeout: s.timeout, HeartbeatTimeout: s.timeout,
	}, func(l *conn.Listener, err error) {
		ln, failure = l, err
		close(done)
	})
	if err == nil {
		err = s.awaitDone(ctx, done)
	}
	if err != nil {
		return nil, err
	}
	return ln, failure
}

func (s *server) listening() hostPort {
	return hostPort{s.rdma.Addr().Addr().String(), s.rdma.Addr().Port()}
}

func (s *server) close() error {
	if s.tcp != nil {
		_ = s.tcp.Close()
	}
	if s.rdma != nil {
		ctx, cancel := context.WithTimeout(context.Background(), closeLimit)
		defer cancel()
		// A client that is still checking learns of this by its connections' end.
		_ = s.rdma.Shutdown(ctx)
	}
	s.stop()
	err := s.host.close()
	if err != nil {
		return err
	}
	stopped := make(chan struct{})
	go func() {
		s.running.Wait()
		close(stopped)
	}()
	return s.awaitDone(context.Background(), stopped)
}

// accepted is the state of a client's connection.
type accepted struct {
	hello
	requests  chan []byte
	discarded uint64
}

// onRequest ignores the errors of its answers, which mean that the client has gone.
func (s *server) onRequest(r *conn.Request) {
	h, err := parseHello(r.PrivateData())
	switch {
	case errors.Is(err, errNotRdmacheck):
		_ = r.Reject("this is an rdmacheck server")
	case err != nil:
		_ = r.Reject(err.Error())
	case h.service != servicePing && len(s.sessions) == maxSessions:
		_ = r.RejectForNow("the server is busy with other clients")
	default:
		r.SetValue(&accepted{hello: h, requests: make(chan []byte, 1)})
		_ = r.Accept(nil)
	}
}

func (s *server) onOpen(c *conn.Conn) {
	a := c.Value().(*accepted)
	if a.service != servicePing {
		select {
		case s.sessions <- struct{}{}:
		default:
			// Others opened during its handshake.
			c.Abort()
			return
		}
	}
	s.conns.Store(a.id, c)
	s.running.Go(func() {
		defer time.AfterFunc(lifetime, c.Abort).Stop()
		if a.service == serviceControl {
			(&session{server: s, conn: c}).serve(a.requests)
		}
		<-c.Done()
		s.conns.CompareAndDelete(a.id, c)
		if a.service != servicePing {
			<-s.sessions
		}
	})
}

// onMessage ignores the errors of Send, which mean that the connection is ending.
func onMessage(c *conn.Conn, m conn.Message) {
	a, b := c.Value().(*accepted), m.Bytes()
	switch {
	case a.service == serviceEcho, a.service == servicePing && len(b) <= maxPing:
		_ = c.Send(b)
	case a.service == serviceDiscard && len(b) > 0:
		a.discarded += uint64(len(b))
	case a.service == serviceDiscard:
		_ = c.Send(binary.BigEndian.AppendUint64(nil, a.discarded))
	case a.service == serviceControl && len(b) <= maxRequest && len(a.requests) == 0:
		a.requests <- append([]byte(nil), b...)
	default:
		c.Abort()
	}
}
