//go:build linux && netns

package network

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/netns"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

const (
	megabits = 100
	farAddrs = netns.FarAddr + ":7471," + netns.SecondFarAddr + ":7471"
)

var uploadTo = flag.String("upload", "", "be the far end of TestDownloadOverTwoLinks, at this address")

// endless is the bytes that every test here sends.
func endless() io.Reader { return rand.NewChaCha8([32]byte{}) }

// checker compares what it is given with endless, and notes the longest pause.
type checker struct {
	mu      sync.Mutex
	want    io.Reader
	total   int
	last    time.Time
	longest time.Duration
	wrong   bool
}

func (c *checker) Write(b []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	want := make([]byte, len(b))
	_, _ = c.want.Read(want)
	if c.total > 0 {
		c.longest = max(c.longest, time.Since(c.last))
	}
	c.total, c.last, c.wrong = c.total+len(b), time.Now(), c.wrong || !bytes.Equal(b, want)
	return len(b), nil
}

// awaitMore waits for more than any buffer holds, and returns the longest pause in that.
func (c *checker) awaitMore(t *testing.T) (longest time.Duration) {
	t.Helper()
	c.mu.Lock()
	until := c.total + 8<<20
	c.mu.Unlock()
	bed.Until(t, "more has arrived", func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.wrong {
			t.Fatalf("a byte before %d is wrong", c.total)
		}
		if c.total >= until {
			longest, c.longest = c.longest, 0
		}
		return c.total >= until
	})
	return longest
}

// cutInTurn cuts whichever link is in use, four times, and then both for 20 s.
func cutInTurn(t *testing.T, links *netns.TwoLinks, got *checker) {
	got.awaitMore(t)
	for turn := range 4 {
		links.Silence(turn % 2)
		pause := got.awaitMore(t)
		t.Logf("with link %d cut, the longest pause was %v", turn%2, pause)
		if pause > 2*time.Second && os.Getenv("RDMAREACTOR_TEST_MEASURE") != "" {
			t.Error("that is over 2 s")
		}
		links.Restore(turn%2, megabits)
	}
	links.Silence(0)
	links.Silence(1)
	<-time.After(20 * time.Second)
	links.Restore(1, megabits)
	t.Logf("with both links cut for 20 s, the pause was %v", got.awaitMore(t))
}

func limitedLinks(t *testing.T) *netns.TwoLinks {
	links := netns.NewTwoLinks(t)
	links.Limit(0, megabits)
	links.Limit(1, megabits)
	return links
}

func TestEchoOverTwoLinks(t *testing.T) {
	t.Parallel()
	netns.Run(t, func(t *testing.T) {
		echo, links := testenv.Example(t, "echo"), limitedLinks(t)
		links.Command(echo, "server", "-provider", "iwarp", "-resume", "30s", "-addr", ":7471").Start().Listening()
		client := process.New(t, echo, "client", "-provider", "iwarp", "-resume", "30s", "-addr", farAddrs, "-stdin")
		input, err := client.Cmd.StdinPipe()
		bed.Must(t, err)
		got, stop, sent := &checker{want: endless()}, make(chan struct{}), make(chan int64)
		client.Cmd.Stdout = got
		client.Start()
		go func() {
			source, total := endless(), int64(0)
			for err := error(nil); err == nil && !isClosed(stop); {
				var n int64
				n, err = io.CopyN(input, source, 1<<20)
				total += n
			}
			_ = input.Close()
			sent <- total
		}()
		cutInTurn(t, links, got)
		close(stop)
		total := bed.Receive(t, sent)
		client.Succeeds()
		if got.wrong || int64(got.total) != total || strings.Count(client.Err.String(), "resumed on") < 5 {
			t.Errorf("%d of %d bytes came back, wrong: %v\n%s", got.total, total, got.wrong, client.Err.String())
		}
	})
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func TestDownloadOverTwoLinks(t *testing.T) {
	cfg := stream.Config{Conn: conn.Config{Resume: 30 * time.Second}}
	if *uploadTo != "" {
		ln, err := stream.Listen(bed.Reactor(t, reactor.Config{}), *uploadTo, cfg)
		bed.Must(t, err)
		fmt.Println("listening on", ln.Addr())
		c, err := ln.Accept()
		bed.Must(t, err)
		_, _ = io.CopyN(c, endless(), 1<<30)
		return
	}
	t.Parallel()
	netns.Run(t, func(t *testing.T) {
		links := limitedLinks(t)
		self, err := os.Executable()
		bed.Must(t, err)
		links.Command(self, "-test.run", t.Name(), "-upload", ":7471").Start().Listening()
		c, err := stream.Dial(bed.Context(t), bed.Reactor(t, reactor.Config{}), farAddrs, cfg)
		bed.Must(t, err)
		got, ended := &checker{want: endless()}, make(chan error, 1)
		go func() {
			_, err := io.Copy(got, c)
			ended <- err
		}()
		cutInTurn(t, links, got)
		failure := errors.Join(c.Close(), <-ended)
		if !errors.Is(failure, net.ErrClosed) {
			t.Errorf("the download ended with %v", failure)
		}
	})
}

// The gaps between packets are longer than the break timeout, which has to grow.
func TestProgressOnASlowLink(t *testing.T) {
	t.Parallel()
	netns.Run(t, func(t *testing.T) {
		netns.Limit(t, 100_000)
		cfg := conn.Config{Resume: 2 * time.Minute, BreakTimeout: 300 * time.Millisecond}
		p := bed.Connect(t, cfg, cfg)
		bed.Must(t, errors.Join(p.Client.Send(bed.Payload(1, 50_000)), p.Server.Send(bed.Payload(2, 50_000))))
		for i, end := range []bed.End{p.Server, p.Client} {
			select {
			case got := <-end.Messages:
				if !bytes.Equal(got, bed.Payload(i+1, 50_000)) {
					t.Error("a message has changed")
				}
			case <-time.After(cfg.Resume):
				t.Fatalf("no progress, after %d false alarms", end.Stats().Breaks)
			}
		}
		t.Logf("there were %d false alarms", p.Client.Stats().Breaks)
		p.Finish(t)
	})
}
