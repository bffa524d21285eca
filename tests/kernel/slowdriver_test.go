//go:build rdmavm && ibverbs

package kernel

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/datagram"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
)

// spare is on a Soft-RoCE device that the reactor first uses under the delays.
const spare = "203.0.113.1"

// onTheReactor are the calls that the work on the reactor must be seen to make.
const onTheReactor = `ibv_alloc_pd ibv_dealloc_pd ibv_create_cq ibv_destroy_cq ibv_create_srq ibv_destroy_srq
	ibv_create_qp ibv_modify_qp ibv_destroy_qp ibv_reg_mr_iova2 ibv_dereg_mr ibv_alloc_mw ibv_dealloc_mw
	ibv_create_ah ibv_destroy_ah ibv_attach_mcast ibv_detach_mcast ibv_query_port
	rdma_resolve_route rdma_connect rdma_accept rdma_reject rdma_establish rdma_disconnect rdma_destroy_id
	rdma_listen rdma_join_multicast rdma_leave_multicast`

func TestSlowCallsDoNotDelayAnEstablishedConnection(t *testing.T) {
	if os.Getenv("SHIM_LOG") == "" {
		runUnderShim(t)
		return
	}
	r := bed.Reactor(t, reactor.Config{})
	stop := keepTalking(t, bed.ConnectOn(t, r, r, conn.Config{}, conn.Config{OnMessage: bed.Echo}))
	defer stop()

	t.Run("Work", func(t *testing.T) {
		var group sync.WaitGroup
		for name, work := range map[string]func(*testing.T){
			"SameDevice": func(t *testing.T) { connect(t, r, testenv.Addr().String()) },
			"NewDevice":  func(t *testing.T) { connect(t, r, spare) },
			"Loopback":   func(t *testing.T) { connect(t, r, "127.0.0.1") },
			"Refusal":    func(t *testing.T) { refuse(t, r) },
			"Datagrams":  func(t *testing.T) { useDatagrams(t, r) },
		} {
			group.Go(func() { t.Run(name, work) })
		}
		group.Wait()
	})
	loseAddress(t, r)
	awaitCalls(t, onTheReactor)

	// The reactor has no reason to open a device now, but must be caught if it does.
	_, err := ibv.Devices()
	bed.Must(t, err)
	awaitCalls(t, "ibv_open_device ibv_close_device")
}

func runUnderShim(t *testing.T) {
	dir := t.TempDir()
	shim, count, log := filepath.Join(dir, "shim.so"), filepath.Join(dir, "count"), filepath.Join(dir, "log")
	run(t, exec.Command("cc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", shim, "testdata/shim.c", "-ldl"))
	bed.Must(t, errors.Join(os.WriteFile(count, make([]byte, 8), 0o600), os.WriteFile(log, nil, 0o600)))
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), "LD_PRELOAD="+shim, "SHIM_COUNT="+count, "SHIM_LOG="+log)
	output, err := child.CombinedOutput()
	t.Logf("%s", output)
	if err != nil {
		t.Errorf("the process under the shim failed: %v", err)
	}
	calls, err := os.ReadFile(log)
	bed.Must(t, err)
	t.Logf("%d calls were delayed", bytes.Count(calls, []byte("\n")))
	if len(calls) == 0 {
		t.Error("the shim delayed nothing")
	}
	for line := range strings.Lines(string(calls)) {
		name, stalled := strings.CutSuffix(line, " stalled\n")
		if stalled {
			t.Errorf("no round trip finished during %s", name)
		}
	}
}

func run(t *testing.T, command *exec.Cmd) {
	t.Helper()
	output, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v: %s", command, err, output)
	}
}

// keepTalking switches the delays on, and counts round trips for the shim.
func keepTalking(t *testing.T, p *bed.Pair) (stop func()) {
	file, err := os.OpenFile(os.Getenv("SHIM_COUNT"), os.O_RDWR, 0)
	bed.Must(t, err)
	shared, err := unix.Mmap(int(file.Fd()), 0, 8, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	bed.Must(t, errors.Join(err, file.Close()))
	count := (*atomic.Uint64)(unsafe.Pointer(&shared[0]))
	count.Store(1)

	ctx, cancel := context.WithCancel(t.Context())
	var (
		talker  sync.WaitGroup
		slowest time.Duration
	)
	talker.Go(func() {
		for pace := time.Tick(10 * time.Millisecond); ; <-pace {
			start := time.Now()
			err := p.Client.Send([]byte("ping"))
			if err != nil {
				t.Errorf("the established connection failed: %v", err)
				return
			}
			select {
			case <-p.Client.Messages:
				slowest = max(slowest, time.Since(start))
				count.Add(1)
			case <-ctx.Done():
				return
			}
		}
	})
	return func() {
		cancel()
		talker.Wait()
		t.Logf("the slowest of %d round trips took %v", count.Swap(0)-1, slowest)
	}
}

func awaitCalls(t *testing.T, names string) {
	for name := range strings.FieldsSeq(names) {
		bed.Until(t, "the shim to delay "+name, func() bool {
			calls, err := os.ReadFile(os.Getenv("SHIM_LOG"))
			return err == nil && bytes.Contains(calls, []byte(name+" "))
		})
	}
}

// patient allows for handshakes that are made of delayed calls.
func patient(cfg conn.Config) conn.Config {
	cfg.HandshakeTimeout, cfg.CloseTimeout, cfg.NoRetry = testenv.Patience, testenv.Patience, true
	return cfg
}

func dial(t *testing.T, r *reactor.Reactor, host string, server conn.Config) (*conn.Conn, error) {
	ln, err := conn.Listen(r, host+":0", patient(server))
	bed.Must(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	return conn.Dial(bed.Context(t), r, host+":"+strconv.Itoa(int(ln.Addr().Port())), patient(conn.Config{}))
}

// connect makes a connection, registers and lends memory on it, and closes it.
func connect(t *testing.T, r *reactor.Reactor, host string) {
	var cfg conn.Config
	server, ctx := bed.Record(&cfg), bed.Context(t)
	c, err := dial(t, r, host, cfg)
	bed.Must(t, err)
	large := bed.Payload(1, 1<<20)
	bed.Must(t, c.SendWait(ctx, large))
	server.Expect(t, large)

	region, err := conn.Register(make([]byte, 4096), conn.LocalWrite)
	bed.Must(t, err)
	bed.Must(t, region.Pin(ctx, r))
	if c.Info().Capabilities.Windows {
		window, err := c.Lend(ctx, region.All(), conn.RemoteRead)
		bed.Must(t, err)
		bed.Must(t, window.Revoke(ctx))
	}
	bed.Must(t, region.Release(ctx))
	bed.Must(t, c.Close())
	bed.Receive(t, c.Done())
	bed.Must(t, bed.Receive(t, server.Closed))
}

func refuse(t *testing.T, r *reactor.Reactor) {
	_, err := dial(t, r, testenv.Addr().String(), conn.Config{OnRequest: func(r *conn.Request) { _ = r.Reject("no") }})
	_, refused := errors.AsType[*conn.RejectedError](err)
	if !refused {
		t.Errorf("got %v, want a refusal", err)
	}
}

func useDatagrams(t *testing.T, r *reactor.Reactor) {
	ctx, arrived := bed.Context(t), make(chan struct{}, 2)
	e, err := datagram.Open(ctx, r, spare+":0", datagram.Config{
		Timeout: testenv.Patience, OnMessage: func(*datagram.Endpoint, datagram.Message) { arrived <- struct{}{} },
	})
	bed.Must(t, err)
	group := netip.MustParseAddr("239.255.74.9")
	_, err = e.Join(ctx, group)
	bed.Must(t, err)
	self, err := e.Resolve(ctx, e.Addr().String())
	bed.Must(t, err)
	bed.Must(t, e.Send(self, []byte("hello")))
	bed.Receive(t, arrived)
	bed.Must(t, errors.Join(e.Leave(group), e.Close()))
	bed.Receive(t, e.Done())
}

// loseAddress makes the reactor give up all that it has on the spare device.
func loseAddress(t *testing.T, r *reactor.Reactor) {
	c, err := dial(t, r, spare, conn.Config{})
	bed.Must(t, err)
	ip := func(change string) {
		command := exec.Command("ip", "addr", change, spare+"/24", "dev", "spare0")
		command.Env = []string{}
		run(t, command)
	}
	ip("del")
	t.Cleanup(func() { ip("add") })
	bed.Receive(t, c.Done())
}
