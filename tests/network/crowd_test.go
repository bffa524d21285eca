//go:build linux && netns

package network

import (
	"cmp"
	"crypto/tls"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/netns"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

const (
	// workPerMessage is what saturates the server, since each connection keeps one request with it.
	workPerMessage = 100 * time.Microsecond
	crowdResume    = 30 * time.Second
)

var crowdServer = flag.String("crowd-server", "", "be the server of a crowd: plain or tls")

// crowdSizes is how many connections the tests of crowds have.
func crowdSizes(t testing.TB) (sizes []int) {
	for text := range strings.SplitSeq(cmp.Or(os.Getenv("RDMAREACTOR_TEST_CROWD"), "500"), ",") {
		size, err := strconv.Atoi(text)
		bed.Must(t, err)
		sizes = append(sizes, size)
	}
	return sizes
}

func crowdReactor(t testing.TB) *reactor.Reactor {
	return bed.Reactor(t, reactor.Config{Provider: iwarp.Provider{}, Logger: slog.New(slog.DiscardHandler)})
}

// serveCrowd works on each message and sends it back, until the process is killed.
func serveCrowd(t *testing.T) {
	cfg := conn.Config{Resume: crowdResume, OnMessage: func(c *conn.Conn, m conn.Message) {
		for began := time.Now(); time.Since(began) < workPerMessage; {
			continue
		}
		bed.Echo(c, m)
	}}
	if *crowdServer == "tls" {
		_, cfg.TLS = bed.MutualTLS(t, "127.0.0.1")
		cfg.TLS.ClientAuth = tls.NoClientCert
	}
	ln, err := conn.Listen(crowdReactor(t), "127.0.0.1:0", cfg)
	bed.Must(t, err)
	fmt.Println("listening on", ln.Addr())
	<-ln.Done()
}

// crowd is the clients of a server in another process.
type crowd struct {
	t       testing.TB
	server  *process.Process
	addr    string
	reactor *reactor.Reactor
	tls     *tls.Config

	opened, ended, breaks atomic.Int64
	// replies is for the loop alone. It counts those of each connection since the last mark.
	replies map[*conn.Conn]int
	// served counts the connections that have had a request answered which they sent since then.
	served atomic.Int64
}

func newCrowd(t testing.TB, security string) *crowd {
	self, err := os.Executable()
	bed.Must(t, err)
	c := &crowd{t: t, reactor: crowdReactor(t), replies: map[*conn.Conn]int{}}
	c.server = process.New(t, self, "-test.run=^TestACrowdComesBack$", "-crowd-server="+security).Start()
	c.addr = c.server.Listening()
	if security == "tls" {
		// The server has made its certificate in another process.
		c.tls = &tls.Config{InsecureSkipVerify: true} //nolint:gosec // It is the test's own server.
	}
	return c
}

// add dials n connections at once, and returns how long they took to open.
func (c *crowd) add(n int, resume time.Duration, busy bool) time.Duration {
	cfg := conn.Config{
		Resume: resume, TLS: c.tls,
		OnResume: func(*conn.Conn, conn.Break) { c.breaks.Add(1) },
		OnClose:  func(*conn.Conn, error) { c.ended.Add(1) },
		OnOpen: func(k *conn.Conn) {
			c.opened.Add(1)
			if busy {
				_ = k.Send(make([]byte, 64))
			}
		},
		OnMessage: func(k *conn.Conn, m conn.Message) {
			c.replies[k]++
			if c.replies[k] == 2 {
				c.served.Add(1)
			}
			bed.Echo(k, m)
		},
	}
	want, began := c.opened.Load()+int64(n), time.Now()
	for range n {
		_, err := conn.Start(c.t.Context(), c.reactor, c.addr, cfg)
		bed.Must(c.t, err)
	}
	c.await("all are open", &c.opened, want)
	return time.Since(began)
}

func (c *crowd) await(what string, count *atomic.Int64, want int64) {
	c.t.Helper()
	ticker := time.NewTicker(5 * time.Millisecond)
	defer ticker.Stop()
	for deadline := time.Now().Add(2 * crowdResume); count.Load() < want; <-ticker.C {
		if c.ended.Load() > 0 || time.Now().After(deadline) {
			c.t.Fatalf("waiting until %s: %d of %d are, and %d have ended", what, count.Load(), want, c.ended.Load())
		}
	}
}

// serveAll returns how long it takes until every connection has had a new request answered.
func (c *crowd) serveAll() time.Duration {
	c.t.Helper()
	began, marked := time.Now(), make(chan struct{})
	bed.Must(c.t, c.reactor.Post(func() {
		clear(c.replies)
		c.served.Store(0)
		close(marked)
	}))
	bed.Receive(c.t, marked)
	c.await("all are served", &c.served, c.opened.Load())
	return time.Since(began).Round(time.Millisecond)
}

func TestACrowdComesBack(t *testing.T) {
	if *crowdServer != "" {
		serveCrowd(t)
		return
	}
	for _, size := range crowdSizes(t) {
		for _, security := range []string{"plain", "tls"} {
			t.Run(fmt.Sprint(size, "/", security), func(t *testing.T) {
				netns.Run(t, func(t *testing.T) { breakCrowd(t, size, security) })
			})
		}
	}
}

func breakCrowd(t *testing.T, size int, security string) {
	c := newCrowd(t, security)
	c.add(size, crowdResume, true)
	c.serveAll()
	t.Logf("undisturbed, all are served in %v, after %d breaks", c.serveAll(), c.breaks.Swap(0))

	c.server.Signal(syscall.SIGSTOP)
	<-time.After(2 * time.Second)
	c.server.Signal(syscall.SIGCONT)
	t.Logf("after a pause of 2 s, all are served in %v, with %d breaks", c.serveAll(), c.breaks.Swap(0))

	netns.Cut(t)
	<-time.After(10 * time.Second)
	netns.Mend(t)
	t.Logf("after a cut of 10 s, all are served in %v, with %d breaks", c.serveAll(), c.breaks.Swap(0))
}

// BenchmarkDialsToASaturatedServer times 2,000 dials beside 2,000 busy connections.
func BenchmarkDialsToASaturatedServer(b *testing.B) {
	const size = 2000
	var took time.Duration
	for b.Loop() {
		c := newCrowd(b, "plain")
		c.add(size, 0, true)
		c.serveAll()
		took += c.add(size, 0, true)
		_ = c.reactor.Close()
		c.server.Signal(syscall.SIGKILL)
	}
	b.ReportMetric(took.Seconds()/float64(b.N), "s/2000-dials")
	b.ReportMetric(0, "ns/op")
}

// BenchmarkIdleResumableConnections reports what 1,000 of them cost each end.
func BenchmarkIdleResumableConnections(b *testing.B) {
	const size, settling, period = 1000, 3 * time.Second, 10 * time.Second
	c := newCrowd(b, "plain")
	c.add(size, crowdResume, false)
	<-time.After(settling)
	ends := map[string]int{"client": os.Getpid(), "server": c.server.Cmd.Process.Pid}
	before := map[string]time.Duration{}
	for name, pid := range ends {
		before[name] = cpuTime(b, pid)
	}
	for b.Loop() {
		<-time.After(period)
	}
	for name, pid := range ends {
		b.ReportMetric(100*(cpuTime(b, pid)-before[name]).Seconds()/b.Elapsed().Seconds(), name+"-%-of-a-core")
	}
	b.ReportMetric(0, "ns/op")
}

func cpuTime(t testing.TB, pid int) time.Duration {
	// This is what clock_getcpuclockid(3) computes.
	const schedulerClock = 2
	var used unix.Timespec
	bed.Must(t, unix.ClockGettime(int32(^pid<<3|schedulerClock), &used))
	return time.Duration(used.Nano())
}
