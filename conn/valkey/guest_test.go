//go:build linux && rdmavm

package valkey_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/nettest"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/valkey"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func write(c net.Conn, p []byte) error {
	_, err := c.Write(p)
	return err
}

func readExactly(t *testing.T, c net.Conn, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	testbed.Must(t, c.SetReadDeadline(time.Now().Add(testenv.Patience)))
	_, err := io.ReadFull(c, got)
	if err != nil || !bytes.Equal(got, want) {
		t.Fatalf("read other bytes than were written, or failed: %v", err)
	}
}

func TestConformance(t *testing.T) {
	b := newBed(t)
	nettest.TestConn(t, func() (c1, c2 net.Conn, stop func(), err error) {
		c, s := b.connect(t)
		return c, s.program, func() { _, _ = c.Close(), s.program.Close() }, nil
	})
	testbed.Idle(t, b.clientSide)
	testbed.Until(t, "the buffers are deregistered", func() bool { return testbed.Usage(t, b.clientSide).Regions == 0 })
}

func TestEchoInRandomSizes(t *testing.T) {
	c, s := newBed(t).connect(t)
	go io.Copy(s.program, s.program) //nolint:errcheck // It ends with the pipe.
	want := testbed.Payload(1, 2<<20)
	go func() {
		for random, rest := rand.New(rand.NewPCG(1, 1)), want; len(rest) > 0; {
			n := min(len(rest), random.IntN(1<<random.IntN(19)))
			_ = write(c, rest[:n])
			rest = rest[n:]
		}
	}()
	readExactly(t, c, want)
	testbed.Must(t, errors.Join(write(s.program, []byte("bye")), s.program.Close()))
	last, err := io.ReadAll(c)
	if string(last) != "bye" || err != nil || !errors.Is(write(c, last), syscall.EPIPE) {
		t.Errorf("the stream ended with %q and %v", last, err)
	}
}

// A paused end posts no receive again, like a server that has been stopped.
func TestStoppedServerNeverRunsOutOfReceives(t *testing.T) {
	c, s := newBed(t).connect(t)
	s.Pause()
	want := testbed.Payload(1, 1500)
	for i := range want {
		testbed.Must(t, write(c, want[i:i+1]))
		// Long enough that few Writes share a request.
		time.Sleep(4 * time.Millisecond)
	}
	testbed.Must(t, c.Close())
	s.Resume()
	readExactly(t, s.program, want)
	testbed.Receive(t, s.Done())
	requests := s.Stats().MessagesReceived
	if requests < 1000 || requests > 1024 {
		t.Errorf("the server got %d requests, so the limit was not what held them", requests)
	}
}

func TestReceivesComeBackAndSmallWritesShareThem(t *testing.T) {
	c, s := newBed(t).connect(t)
	for i := range 1200 {
		testbed.Must(t, write(c, []byte{byte(i)}))
		readExactly(t, s.program, []byte{byte(i)})
	}
	before, want := s.Stats().MessagesReceived, testbed.Payload(1, 20_000)
	for i := range want {
		testbed.Must(t, write(c, want[i:i+1]))
	}
	readExactly(t, s.program, want)
	requests := int(s.Stats().MessagesReceived - before)
	if requests > len(want)/2 {
		t.Errorf("%d Writes took %d receives", len(want), requests)
	}
}

func TestEachDirectionWaitsForItsReader(t *testing.T) {
	b := newBed(t)
	c, s := b.connect(t)
	data := testbed.Payload(1, 400_000)
	for _, way := range []struct {
		from, to net.Conn
		most     int
	}{{c, s.program, serverBuffer}, {s.program, c, b.dialer.ReadBuffer + 32<<10}} {
		testbed.Must(t, way.from.SetWriteDeadline(time.Now().Add(time.Second)))
		n, err := way.from.Write(data)
		if !errors.Is(err, os.ErrDeadlineExceeded) || n > way.most {
			t.Fatalf("%d bytes were taken with nobody reading: %v", n, err)
		}
		testbed.Must(t, way.from.SetWriteDeadline(time.Time{}))
		go write(way.from, data[n:]) //nolint:errcheck // The reader would miss the bytes.
		readExactly(t, way.to, data)
	}
}

func TestImpossibleInputEndsOnlyItsConnection(t *testing.T) {
	b := newBed(t)
	bystander, its := b.connect(t)
	send := func(message []byte) func(*serverEnd) error {
		return func(s *serverEnd) error { return s.Send(message) }
	}
	for name, misbehave := range map[string]func(*serverEnd) error{
		"a short command":      send([]byte{0, 2}),
		"an unknown command":   send(append([]byte{0, 9}, make([]byte, 30)...)),
		"an unasked reply":     send(make([]byte, 32)),
		"an empty buffer":      send(offerOf(4096, 0, 1)),
		"a buffer that wraps":  send(offerOf(1<<64-5, 10, 1)),
		"a buffer out of turn": func(s *serverEnd) error { return s.Send(s.offer) },
		"a count beyond the buffer": func(s *serverEnd) error {
			return s.Post(conn.Op{Kind: conn.OpWrite, Local: []conn.Slice{s.inbox.Slice(0, 1)}, Remote: <-s.offers, HasImmediate: true, Immediate: 50_001})
		},
	} {
		c, s := b.connect(t)
		testbed.Must(t, errors.Join(misbehave(s), c.SetDeadline(time.Now().Add(testenv.Patience))))
		_, err := io.ReadAll(c)
		if !errors.Is(err, conn.ErrProtocol) || !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("%s: got %v", name, err)
		}
		testbed.Receive(t, s.Done())
	}
	testbed.Must(t, write(bystander, []byte("fine")))
	readExactly(t, its.program, []byte("fine"))
}

func TestPeerThatIsNotValkeyFailsTheDial(t *testing.T) {
	b := newBed(t)
	ln := testbed.Listen(t, b.serverSide, conn.Config{Raw: &conn.RawConfig{}, OnMessage: func(*conn.Conn, conn.Message) {}})
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
	defer cancel()
	_, err := b.dialer.DialContext(ctx, "tcp", ln.Addr().String())
	if !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), "may not be Valkey") {
		t.Errorf("got %v", err)
	}
	testbed.Idle(t, b.clientSide)
}

func TestDefaultReactorPrefersRDMA(t *testing.T) {
	b := newBed(t)
	b.dialer.Reactor, b.dialer.RequireRDMA = testbed.Reactor(t, reactor.Config{Provider: reactor.Any{}}), true
	c, _ := b.connect(t)
	device := c.(*valkey.Conn).Info().Device
	if device != testenv.Device() {
		t.Errorf("connected on %s", device)
	}
}

func TestServerWithOnlyTCPIsReachedUnlessRDMAIsNamed(t *testing.T) {
	addr := serveTCP(t, testenv.HostPort(0), nil)
	if !testenv.OnSIW() {
		// On siw, an RDMA dial would itself come to the TCP port.
		_, err := (&valkey.Dialer{Reactor: testbed.Reactor(t, reactor.Config{})}).DialContext(testbed.Context(t), "tcp", addr)
		if err == nil {
			t.Error("a reactor on rdma-core alone fell back")
		}
	}
	var logs testbed.Logs
	d := &valkey.Dialer{Reactor: testbed.Reactor(t, reactor.Config{Provider: reactor.Any{}}), Logger: logs.Logger()}
	c, err := d.DialContext(testbed.Context(t), "tcp", addr)
	testbed.Must(t, err)
	ping(t, c)
	if logs.Count("plain TCP") != 1 {
		t.Error("the fallback was not logged once")
	}
}
