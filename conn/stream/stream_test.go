//go:build linux

package stream_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// tight makes a few kilobytes enough to block a writer.
func tight() stream.Config {
	return stream.Config{ReadBuffer: 8 << 10, WriteBuffer: 8 << 10, Conn: conn.Config{MaxWindow: 8}}
}

func background(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

func write(c net.Conn, p []byte) error {
	_, err := c.Write(p)
	return err
}

func readOne(c net.Conn) error {
	_, err := c.Read(make([]byte, 1))
	return err
}

func writeUntilError(c net.Conn) error {
	for p := make([]byte, 1000); ; {
		err := write(c, p)
		if err != nil {
			return err
		}
	}
}

// readToEnd reads until io.EOF, before which must come exactly want.
func readToEnd(c net.Conn, want []byte) error {
	got, err := io.ReadAll(c)
	if err == nil && !bytes.Equal(got, want) {
		return errors.New("read other bytes than were written")
	}
	return err
}

// fill writes until the stream has taken nothing for a while.
func fill(t *testing.T, c net.Conn) (written []byte) {
	t.Helper()
	for seed := 0; ; seed++ {
		p := testbed.Payload(seed, 16<<10)
		testbed.Must(t, c.SetWriteDeadline(time.Now().Add(time.Duration(testbed.Scale(50, 300))*time.Millisecond)))
		n, err := c.Write(p)
		written = append(written, p[:n]...)
		if len(written) > 16<<20 {
			t.Fatal("Write never waits")
		}
		if err != nil {
			expect(t, err, "write", os.ErrDeadlineExceeded)
		}
		if n == 0 && len(written) > 0 {
			testbed.Must(t, c.SetWriteDeadline(time.Time{}))
			return written
		}
	}
}

func expect(t *testing.T, err error, op string, want error) {
	t.Helper()
	opErr, ok := err.(*net.OpError) //nolint:errorlint // Callers assert the type.
	if !ok || opErr.Op != op || !errors.Is(err, want) {
		t.Fatalf("got %v, want a *net.OpError of %s that matches %v", err, op, want)
	}
}

func expectBroken(t *testing.T, err error, op string) {
	t.Helper()
	expect(t, err, op, syscall.ECONNRESET)
	if errors.Is(err, io.EOF) || errors.Is(err, net.ErrClosed) || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("%v passes for a harmless error", err)
	}
}

func TestEchoInRandomSizes(t *testing.T) {
	for name, cfg := range map[string]stream.Config{"default": {}, "tight": tight()} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, cfg)
			client, server := b.connect(t)
			want := testbed.Payload(1, testbed.Scale(4<<20, 512<<10))
			echoed := background(func() error {
				random, p := rand.New(rand.NewPCG(1, 1)), make([]byte, 1<<18)
				for {
					n, err := server.Read(p[:1+random.IntN(1<<random.IntN(19))])
					if err != nil {
						return errors.Join(readToEnd(server, nil), server.Close())
					}
					err = write(server, p[:n])
					if err != nil {
						return err
					}
				}
			})
			read := background(func() error { return readToEnd(client, want) })
			for random, rest := rand.New(rand.NewPCG(2, 2)), want; len(rest) > 0; {
				n := min(len(rest), random.IntN(1<<random.IntN(20)))
				testbed.Must(t, write(client, rest[:n]))
				rest = rest[n:]
			}
			testbed.Must(t, client.CloseWrite())
			testbed.Must(t, errors.Join(testbed.Receive(t, echoed), testbed.Receive(t, read), client.Shutdown(testbed.Context(t))))
			testbed.Idle(t, b.clientSide, b.serverSide)
		})
	}
}

func TestHalfCloseOutlastsCloseTimeout(t *testing.T) {
	const timeout = 20 * time.Millisecond
	client, server := newBed(t, stream.Config{Conn: conn.Config{CloseTimeout: timeout}}).connect(t)
	testbed.Must(t, errors.Join(write(client, []byte("question")), client.CloseWrite(), client.CloseWrite()))
	expect(t, write(client, []byte("more")), "write", syscall.EPIPE)
	testbed.Must(t, readToEnd(server, []byte("question")))

	testbed.Must(t, client.SetReadDeadline(time.Now().Add(5*timeout)))
	expect(t, readOne(client), "read", os.ErrDeadlineExceeded)
	testbed.Must(t, client.SetReadDeadline(time.Time{}))
	testbed.Must(t, errors.Join(write(server, []byte("answer")), server.CloseWrite()))
	testbed.Must(t, readToEnd(client, []byte("answer")))
}

func TestBackpressureIsBoundedAndLosesNothing(t *testing.T) {
	for name, c := range map[string]struct {
		cfg  stream.Config
		most int
	}{"default": {stream.Config{}, 8 << 20}, "tight": {tight(), 8 << 10}} {
		t.Run(name, func(t *testing.T) {
			client, server := newBed(t, c.cfg).connect(t)
			written := fill(t, client)
			if len(written) > c.most {
				t.Errorf("%d bytes were taken with nobody reading", len(written))
			}
			closed := background(func() error { return client.Shutdown(testbed.Context(t)) })
			testbed.Must(t, readToEnd(server, written))
			testbed.Must(t, testbed.Receive(t, closed))
		})
	}
}

func TestBlockedWriterStillReads(t *testing.T) {
	client, server := newBed(t, stream.Config{}).connect(t)
	fill(t, server)
	want := testbed.Payload(1, testbed.Scale(6<<20, 1<<20))
	read := background(func() error { return readToEnd(server, want) })
	testbed.Must(t, errors.Join(write(client, want), client.CloseWrite(), testbed.Receive(t, read)))
}

func TestConcurrentWritesDoNotInterleave(t *testing.T) {
	const writers, size = 4, 70 << 10
	client, server := newBed(t, tight()).connect(t)
	var wg sync.WaitGroup
	defer wg.Wait()
	for i := range byte(writers) {
		wg.Go(func() { _ = write(client, bytes.Repeat([]byte{i}, size)) })
	}
	for range writers {
		p := make([]byte, size)
		_, err := io.ReadFull(server, p)
		if err != nil || bytes.Count(p, p[:1]) != size {
			t.Errorf("a Write was split by another, or failed: %v", err)
		}
	}
}

func TestCloseReleasesBlockedCalls(t *testing.T) {
	b := newBed(t, tight())
	client, _ := b.connect(t)
	var reads, writes, accepts []<-chan error
	for range 3 {
		reads = append(reads, background(func() error { return readOne(client) }))
		accepts = append(accepts, background(func() error {
			_, err := b.ln.Accept()
			return err
		}))
	}
	fill(t, client)
	for range 3 {
		writes = append(writes, background(func() error { return writeUntilError(client) }))
	}
	testbed.Must(t, errors.Join(client.Close(), b.ln.Close()))
	for i := range 3 {
		expect(t, testbed.Receive(t, reads[i]), "read", net.ErrClosed)
		expect(t, testbed.Receive(t, writes[i]), "write", net.ErrClosed)
		expect(t, testbed.Receive(t, accepts[i]), "accept", net.ErrClosed)
	}
	expect(t, client.Close(), "close", net.ErrClosed)
	expect(t, client.CloseWrite(), "close", net.ErrClosed)
	expect(t, client.SetDeadline(time.Now()), "set", net.ErrClosed)
	expect(t, b.ln.Close(), "close", net.ErrClosed)
}

func TestWritingToAClosedStreamFails(t *testing.T) {
	b := newBed(t, tight())
	client, server := b.connect(t)
	fill(t, client)
	blocked := background(func() error { return writeUntilError(client) })
	testbed.Must(t, errors.Join(write(server, []byte("goodbye")), server.Close()))
	expect(t, testbed.Receive(t, blocked), "write", syscall.EPIPE)
	testbed.Idle(t, b.clientSide, b.serverSide)
	testbed.Must(t, errors.Join(readToEnd(client, []byte("goodbye")), client.Close()))
}

func TestBreakIsNeverEOF(t *testing.T) {
	b := newBed(t, tight())
	client, server := b.connect(t)
	testbed.Must(t, errors.Join(write(server, []byte("ab")), readOne(client)))
	fill(t, client)
	blocked := background(func() error { return writeUntilError(client) })
	accept := background(func() error {
		_, err := b.ln.Accept()
		return err
	})
	testbed.Must(t, b.serverSide.Close())

	expectBroken(t, testbed.Receive(t, blocked), "write")
	testbed.Must(t, readOne(client))
	expectBroken(t, readOne(client), "read")
	expectBroken(t, client.Shutdown(testbed.Context(t)), "close")
	_, err := io.ReadAll(server)
	expect(t, err, "read", reactor.ErrClosed)
	expect(t, testbed.Receive(t, accept), "accept", net.ErrClosed)
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	if testenv.Race {
		t.Skip("the race detector allocates")
	}
	client, server := newBed(t, stream.Config{}).connect(t)
	go io.Copy(struct{ io.Writer }{server}, server) //nolint:errcheck // It ends with the reactor.
	p := make([]byte, 64)
	allocs := testbed.AllocsPerRun(func() {
		testbed.Must(t, client.SetDeadline(time.Now().Add(testenv.Patience)))
		testbed.Must(t, write(client, p))
		_, err := io.ReadFull(client, p)
		testbed.Must(t, err)
	})
	if allocs > 0 {
		t.Errorf("%v allocations for each round trip", allocs)
	}
}

func BenchmarkCopy(b *testing.B) {
	for name, size := range map[string]int{"1KiB": 1 << 10, "32KiB": 32 << 10, "1MiB": 1 << 20} {
		b.Run(name, func(b *testing.B) {
			client, server := newBed(b, stream.Config{}).connect(b)
			go io.CopyBuffer(struct{ io.Writer }{io.Discard}, server, make([]byte, 32<<10)) //nolint:errcheck // It ends with the stream.
			b.SetBytes(int64(size))
			b.ReportAllocs()
			for p := make([]byte, size); b.Loop(); {
				err := write(client, p)
				if err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

func TestDrainDeliversAllThatWasWritten(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	for _, side := range []string{"client", "server"} {
		t.Run(side, func(t *testing.T) {
			t.Parallel()
			b := newParallelBed(t, stream.Config{})
			drained, want := b.clientSide, testbed.Payload(1, 256<<10)
			var reads []<-chan error
			for i := range testbed.Scale(40, 4) {
				writer, reader := b.connect(t)
				if side == "server" {
					drained, writer, reader = b.serverSide, reader, writer
				}
				testbed.Must(t, write(writer, want))
				if i%2 == 0 {
					testbed.Must(t, writer.Close())
				}
				reads = append(reads, background(func() error { return readToEnd(reader, want) }))
			}
			testbed.Must(t, drained.Drain(testbed.Context(t)))
			for _, read := range reads {
				testbed.Must(t, testbed.Receive(t, read))
			}
		})
	}
}

func TestInfoAndStatsDescribeTheStream(t *testing.T) {
	client, server := newBed(t, stream.Config{}).connect(t)
	want := testbed.Payload(1, 300<<10)
	testbed.Must(t, errors.Join(write(client, want), client.CloseWrite(), readToEnd(server, want)))
	sent, received := client.Stats().BytesSent, server.Stats().BytesReceived
	if sent != uint64(len(want)) || received != sent {
		t.Errorf("%d bytes were sent and %d received, not %d", sent, received, len(want))
	}
	info := client.Info()
	if info.Device == "" || info.Remote.String() != server.LocalAddr().String() {
		t.Errorf("got %+v", info)
	}
}

func TestBothEndsMayWriteAndBeSlowToRead(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	stall := time.Duration(testbed.Scale(300, 1500)) * time.Millisecond
	cfg := tight()
	cfg.Conn.StallTimeout = stall
	client, server := newBed(t, cfg).connect(t)
	toServer, toClient := fill(t, client), fill(t, server)
	// A Write that is blocked would report a break.
	testbed.Must(t, client.SetWriteDeadline(time.Now().Add(4*stall)))
	extra := make([]byte, 1<<20)
	n, err := client.Write(extra)
	expect(t, err, "write", os.ErrDeadlineExceeded)
	testbed.Must(t, errors.Join(client.CloseWrite(), server.CloseWrite()))
	testbed.Must(t, errors.Join(readToEnd(server, append(toServer, extra[:n]...)), readToEnd(client, toClient)))
}
