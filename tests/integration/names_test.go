//go:build linux && !rdmavm

package integration

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/fsm"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// These tests need loopback addresses, which the guest's devices do not have.

// nameServer answers A queries on loopback with what answer returns.
func nameServer(t *testing.T, answer func() []netip.Addr) *net.Resolver {
	socket, err := net.ListenPacket("udp", "127.0.0.1:0")
	bed.Must(t, err)
	var serving sync.WaitGroup
	t.Cleanup(func() {
		_ = socket.Close()
		serving.Wait()
	})
	serving.Go(func() {
		for buffer := make([]byte, 1500); ; {
			n, from, err := socket.ReadFrom(buffer)
			var m dnsmessage.Message
			if err != nil || m.Unpack(buffer[:n]) != nil {
				return
			}
			m.Response, m.RecursionAvailable, m.Additionals = true, true, nil
			q := m.Questions[0]
			if q.Type == dnsmessage.TypeA {
				for _, addr := range answer() {
					m.Answers = append(m.Answers, dnsmessage.Resource{
						Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}, Body: &dnsmessage.AResource{A: addr.As4()},
					})
				}
			}
			reply, _ := m.Pack()
			_, _ = socket.WriteTo(reply, from)
		}
	})
	return &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("udp", socket.LocalAddr().String())
	}}
}

var loopback, otherLoopback = netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("127.0.0.2")

func TestAddressesAsPeopleTypeThem(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{})
	for listen, hosts := range map[string][]string{
		":0":            {"127.0.0.1", "[::1]", "LocalHost", "", "0.0.0.0", "[::ffff:127.0.0.1]"},
		"[::1]:0":       {"[::1]", "[0:0:0:0:0:0:0:1]", "[::]"},
		" LOCALHOST:0 ": {"localhost", " 127.0.0.1"},
	} {
		ln, err := conn.Listen(r, listen, conn.Config{})
		bed.Must(t, err)
		for _, host := range hosts {
			_, err := conn.Dial(bed.Context(t), r, fmt.Sprintf("%s:%d\r\n", host, ln.Addr().Port()), conn.Config{NoRetry: true})
			if err != nil {
				t.Errorf("listening on %q: %v", listen, err)
			}
		}
	}
}

func TestEachAddressOfAHostIsTriedInOneAttempt(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{})
	ln := bed.Listen(t, r, conn.Config{})
	resolver := nameServer(t, func() []netip.Addr { return []netip.Addr{otherLoopback, loopback} })
	_, err := conn.Dial(bed.Context(t), r, fmt.Sprint("two.test.:", ln.Addr().Port()), conn.Config{Resolver: resolver, NoRetry: true})
	bed.Must(t, err)
}

func TestRedialLooksTheNameUpAgain(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{})
	ln := bed.Listen(t, r, conn.Config{})
	var queries atomic.Int32
	resolver := nameServer(t, func() []netip.Addr {
		if queries.Add(1) < 3 {
			return []netip.Addr{otherLoopback}
		}
		return []netip.Addr{loopback}
	})
	_, err := conn.Dial(bed.Context(t), r, fmt.Sprint("moved.test.:", ln.Addr().Port()), conn.Config{Resolver: resolver, Backoff: every(time.Millisecond)})
	bed.Must(t, err)
}

func TestUnknownNameFailsAtOnce(t *testing.T) {
	resolver := nameServer(t, func() []netip.Addr { return nil })
	_, err := conn.Dial(bed.Context(t), bed.Reactor(t, reactor.Config{}), "typo.test.:1", conn.Config{Resolver: resolver})
	failure := wantAs[*conn.DialError](t, err)
	if failure.Stop != nil || !wantAs[*net.DNSError](t, err).IsNotFound {
		t.Errorf("got %v", err)
	}
}

func TestDialsShareALookupThatOneCancelsAlone(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{})
	ln := bed.Listen(t, r, conn.Config{})
	var queries atomic.Int32
	answer := make(chan struct{})
	cfg := conn.Config{Resolver: nameServer(t, func() []netip.Addr {
		queries.Add(1)
		<-answer
		return []netip.Addr{loopback}
	})}
	events := bed.Record(&cfg)
	var dials []*conn.Conn
	for range 20 {
		c, err := conn.Start(bed.Context(t), r, fmt.Sprint("slow.test.:", ln.Addr().Port()), cfg)
		bed.Must(t, err)
		dials = append(dials, c)
	}
	bed.Until(t, "all are resolving", func() bool { return dials[len(dials)-1].State() == fsm.ResolvingAddr })
	dials[0].Abort()
	bed.Receive(t, dials[0].Done())
	close(answer)
	for range dials[1:] {
		bed.Receive(t, events.Opened)
	}
	n := queries.Load()
	if n != 1 {
		t.Errorf("%d queries, want 1", n)
	}
}

func TestStrangerOnThePortHarmsNobody(t *testing.T) {
	p := bed.Connect(t, conn.Config{}, echo)
	stranger, err := net.Dial("tcp", p.Listener.Addr().String())
	bed.Must(t, err)
	defer stranger.Close()
	_, err = stranger.Write([]byte("GET / HTTP/1.1\r\nHost: example.test\r\n\r\n"))
	bed.Must(t, err)
	dropped := make(chan int)
	go func() {
		n, _ := stranger.Read(make([]byte, 1))
		dropped <- n
	}()
	if bed.Receive(t, dropped) != 0 {
		t.Error("the stranger got an answer")
	}
	bed.Must(t, p.Client.Send([]byte("still here")))
	p.Client.Expect(t, []byte("still here"))
	p.Finish(t)
}
