//go:build linux

package stream_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

type features struct{ tls, resume, rings, spread bool }

// load is clients that write requests until they are refused, and a server that echoes them.
type load struct {
	clientSide, serverSide *reactor.Reactor
	ln                     *stream.Listener
	answers                atomic.Int64
	running                sync.WaitGroup
}

func startLoad(t *testing.T, with features, seed uint64) *load {
	t.Helper()
	var (
		base           reactor.Config
		client, server stream.Config
		err            error
	)
	if with.rings {
		base.SharedMemory = reactor.SharedMemoryOn
	}
	if with.tls {
		client.Conn.TLS, server.Conn.TLS = testbed.MutualTLS(t, testenv.Addr().String())
	}
	if with.resume {
		client.Conn.Resume, server.Conn.Resume = time.Minute, time.Minute
	}
	if with.spread {
		server.Conn.Spread = []*reactor.Reactor{testbed.Reactor(t, base), testbed.Reactor(t, base)}
	}
	client.ReadBuffer, server.ReadBuffer = 256<<10, 256<<10
	l := &load{clientSide: testbed.Reactor(t, base), serverSide: testbed.Reactor(t, base)}
	l.ln, err = stream.Listen(l.serverSide, testenv.HostPort(0), server)
	testbed.Must(t, err)
	for i := range uint64(4) {
		c, err := stream.Dial(testbed.Context(t), l.clientSide, l.ln.Addr().String(), client)
		testbed.Must(t, err)
		accepted, err := l.ln.Accept()
		testbed.Must(t, err)
		request := testbed.Payload(int(i), 500+rand.New(rand.NewPCG(seed, i)).IntN(40_000>>i))
		l.running.Go(func() { l.ask(t, c, request) })
		l.running.Go(func() { answer(t, accepted, len(request)) })
		if with.rings && i == 0 {
			testbed.Until(t, "the stream has rings", func() bool { return c.Info().SharedMemory })
		}
	}
	return l
}

func (l *load) ask(t *testing.T, c net.Conn, request []byte) {
	asked := 0
	refused := background(func() error {
		for ; ; asked++ {
			n, err := c.Write(request)
			if err != nil && n > 0 {
				t.Errorf("a Write was cut after %d bytes: %v", n, err)
			}
			if err != nil {
				return err
			}
		}
	})
	answered, got := 0, make([]byte, len(request))
	_, err := io.ReadFull(c, got)
	for ; err == nil && bytes.Equal(got, request); answered++ {
		l.answers.Add(1)
		_, err = io.ReadFull(c, got)
	}
	refusal := <-refused
	if !errors.Is(refusal, syscall.EPIPE) && !errors.Is(refusal, net.ErrClosed) {
		t.Errorf("writing ended with %v", refusal)
	}
	err = errors.Join(only(err, io.EOF), c.Close())
	if err != nil || answered != asked {
		t.Errorf("%d of %d requests were answered: %v", answered, asked, err)
	}
}

func only(err, want error) error {
	if errors.Is(err, want) {
		return nil
	}
	return fmt.Errorf("got %w, want %w", err, want)
}

func answer(t *testing.T, c net.Conn, size int) {
	request := make([]byte, size)
	_, err := io.ReadFull(c, request)
	for ; err == nil; _, err = io.ReadFull(c, request) {
		err = errors.Join(write(c, request[:100]), write(c, request[100:]))
		if err != nil {
			t.Errorf("a request could not be answered: %v", err)
		}
	}
	if !errors.Is(err, io.EOF) && !errors.Is(err, net.ErrClosed) {
		t.Errorf("the requests ended with %v", err)
	}
	err = c.Close()
	if err != nil {
		t.Error(err)
	}
}

func TestDrainUnderLoadAnswersEveryRequest(t *testing.T) {
	seed := uint64(0)
	for _, with := range []features{{}, {tls: true}, {resume: true}, {rings: true}, {spread: true}, {true, true, true, true}} {
		for _, who := range []string{"client", "server", "both", "listener"} {
			seed++
			t.Run(fmt.Sprintf("%+v/%s", with, who), func(t *testing.T) {
				l := startLoad(t, with, seed)
				more := l.answers.Load() + rand.New(rand.NewPCG(seed, 0)).Int64N(200)
				testbed.Until(t, "the load is under way", func() bool { return l.answers.Load() > more })
				var drains []<-chan error
				for _, drain := range map[string][]func(context.Context) error{
					"client": {l.clientSide.Drain}, "server": {l.serverSide.Drain},
					"both": {l.clientSide.Drain, l.serverSide.Drain}, "listener": {l.ln.Shutdown},
				}[who] {
					drains = append(drains, background(func() error { return drain(testbed.Context(t)) }))
				}
				defer l.running.Wait()
				for _, drained := range drains {
					testbed.Must(t, testbed.Receive(t, drained))
				}
			})
		}
	}
}

func TestDrainWaitsForASlowAnswer(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	b := newParallelBed(t, stream.Config{})
	client, server := b.connect(t)
	testbed.Must(t, errors.Join(write(client, []byte("?")), readOne(server)))
	drains := []<-chan error{
		background(func() error { return b.serverSide.Drain(testbed.Context(t)) }),
		background(func() error { return b.clientSide.Drain(testbed.Context(t)) }),
	}
	read := background(func() error { return readToEnd(client, []byte("!")) })
	// This is longer than a drain leaves an idle stream open.
	time.Sleep(2600 * time.Millisecond)
	testbed.Must(t, errors.Join(write(server, []byte("!")), server.Close(), testbed.Receive(t, read)))
	for _, drained := range drains {
		testbed.Must(t, testbed.Receive(t, drained))
	}
}

func TestDrainThatLeavesWorkUndoneFails(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	for name, c := range map[string]struct {
		accept, read bool
		closeTimeout time.Duration
		patience     time.Duration
		want         error
	}{
		"its context ends": {accept: true, read: true, patience: 50 * time.Millisecond, want: context.DeadlineExceeded},
		"no answer":        {accept: true, read: true, closeTimeout: time.Second, patience: testenv.Patience, want: conn.ErrCloseTimeout},
		"no Read":          {accept: true, closeTimeout: time.Second, patience: testenv.Patience, want: conn.ErrCloseTimeout},
		"no Accept":        {patience: testenv.Patience, want: conn.ErrCloseTimeout},
	} {
		for _, who := range []string{"reactor", "listener"} {
			t.Run(name+"/"+who, func(t *testing.T) {
				t.Parallel()
				spread := []*reactor.Reactor{testbed.Reactor(t, reactor.Config{})}
				b := newParallelBed(t, stream.Config{Conn: conn.Config{CloseTimeout: c.closeTimeout, Spread: spread}})
				b.cfg.Conn.Spread = nil
				client, err := b.dial(t)
				testbed.Must(t, errors.Join(err, write(client, []byte("?"))))
				if c.accept {
					server, err := b.ln.Accept()
					testbed.Must(t, err)
					if c.read {
						testbed.Must(t, readOne(server))
					}
				}
				ctx, cancel := context.WithTimeout(t.Context(), c.patience)
				defer cancel()
				drain := map[string]func(context.Context) error{"reactor": b.serverSide.Drain, "listener": b.ln.Shutdown}[who]
				testbed.Must(t, only(drain(ctx), c.want))
			})
		}
	}
}

func TestUploadThatADrainCutsShortDoesNotEndInEOF(t *testing.T) {
	b := newBed(t, stream.Config{})
	client, server := b.connect(t)
	drained := background(func() error { return b.serverSide.Drain(testbed.Context(t)) })
	refused := background(func() error { return writeUntilError(client) })
	n, err := io.Copy(io.Discard, server)
	expect(t, err, "read", net.ErrClosed)
	expect(t, testbed.Receive(t, refused), "write", syscall.EPIPE)
	sent := client.Stats().BytesSent
	if sent != uint64(n) {
		t.Errorf("%d bytes were written and %d read", sent, n)
	}
	testbed.Must(t, errors.Join(server.Close(), testbed.Receive(t, drained)))
}

func TestDrainHandsOutTheStreamsThatWereWaiting(t *testing.T) {
	b := newBed(t, stream.Config{})
	client, err := b.dial(t)
	testbed.Must(t, errors.Join(err, write(client, []byte("all")), client.Close()))
	drained := background(func() error { return b.serverSide.Drain(testbed.Context(t)) })
	testbed.Until(t, "the listener has stopped", func() bool {
		c, err := net.Dial("tcp", b.ln.Addr().String())
		return err != nil || c.Close() != nil
	})
	server, err := b.ln.Accept()
	testbed.Must(t, errors.Join(err, readToEnd(server, []byte("all")), testbed.Receive(t, drained)))
	_, err = b.ln.Accept()
	expect(t, err, "accept", net.ErrClosed)
}

func TestAPeerThatVanishesFailsADrainOnlyIfTheStreamWasUsed(t *testing.T) {
	for _, used := range []bool{false, true} {
		b := newBed(t, stream.Config{})
		// The first message without bytes is the drain's.
		cfg := conn.Config{PrivateData: []byte(greeting), OnMessage: func(c *conn.Conn, m conn.Message) {
			if len(m.Bytes()) == 0 {
				c.Abort()
			}
		}}
		_, err := conn.Dial(testbed.Context(t), b.clientSide, b.ln.Addr().String(), cfg)
		testbed.Must(t, err)
		server, err := b.ln.Accept()
		testbed.Must(t, err)
		if used {
			testbed.Must(t, write(server, []byte("news")))
		}
		err = b.serverSide.Drain(testbed.Context(t))
		if (err != nil) != used {
			t.Errorf("used %v: the drain returned %v", used, err)
		}
	}
}
