//go:build linux && rdmavm

package kernel

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

func echo(t *testing.T, format string, args ...any) *process.Process {
	return process.New(t, testenv.Example(t, "echo"), strings.Fields(fmt.Sprintf(format, args...))...).Start()
}

func portOf(server *process.Process) uint16 {
	return netip.MustParseAddrPort(server.Listening()).Port()
}

func stop(server *process.Process) {
	server.Signal(syscall.SIGTERM)
	server.Succeeds()
}

type report struct {
	Messages           int
	Provider, Fallback string
}

func reportOf(t *testing.T, client *process.Process) (r report) {
	t.Helper()
	bed.Must(t, json.Unmarshal([]byte(client.Succeeds()), &r))
	if r.Messages != 20 {
		t.Errorf("got %+v", r)
	}
	return r
}

func TestOneServerTakesThreeKindsOfClientAtOnce(t *testing.T) {
	onceInGuest(t)
	server := echo(t, "server -provider any -addr :0 -debug 127.0.0.1:0")
	port, status := portOf(server), server.Await(&server.Out, "status page at ")
	var clients []*process.Process
	for _, c := range [][2]string{{"ibv", onRoCE}, {"ibv", onSIW}, {"iwarp", onRoCE}} {
		clients = append(clients, echo(t, "client -provider %s -addr %s:%d -n 20 -json -hold 10m", c[0], c[1], port))
	}
	for _, client := range clients {
		client.Await(&client.Out, `"messages"`)
	}
	response, err := http.Get(status + "?format=json")
	bed.Must(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	bed.Must(t, err)
	var p page
	bed.Must(t, json.Unmarshal(text, &p))
	served := map[string]int{}
	for _, c := range p.Connections {
		served[c.Provider]++
	}
	if served["ibv"] != 1 || served["iwarp"] != 2 {
		t.Errorf("the server has %v", served)
	}
	for _, client := range clients {
		client.Signal(syscall.SIGTERM)
		reportOf(t, client)
	}
	stop(server)
}

func TestAClientReachesEveryServerByRDMAWherePossible(t *testing.T) {
	onceInGuest(t)
	for _, c := range []struct{ server, host, want string }{
		{"ibv", onRoCE, "ibv"}, {"any", onRoCE, "ibv"}, {"iwarp", onRoCE, "iwarp"},
		{"ibv", onSIW, "iwarp"}, {"any", onSIW, "ibv"}, {"iwarp", onSIW, "iwarp"},
		{"any", "127.0.0.1", "ibv"}, {"iwarp", "127.0.0.1", "iwarp"},
	} {
		server := echo(t, "server -provider %s -addr %s:0", c.server, c.host)
		var got report
		// An emulated machine can miss RDMA's head start, which is then a fair fallback.
		for range 3 {
			got = reportOf(t, echo(t, "client -provider any -addr %s -n 20 -json", server.Listening()))
			if !strings.Contains(got.Fallback, "no answer") {
				break
			}
			t.Logf("%+v: %+v", c, got)
		}
		if got.Provider != c.want || (got.Fallback == "") != (c.want == "ibv") {
			t.Errorf("%+v: got %+v", c, got)
		}
		stop(server)
	}
}

// The far end of the link has no RoCE device, so its kernel drops those packets.
func TestADialFallsBackWithinASecondWhenRoCEIsDropped(t *testing.T) {
	onceInGuest(t)
	shell(t, `ip netns add far; ip link add near0 type veth peer name far0 netns far
		ip address add 10.7.0.1/24 dev near0; ip link set near0 up
		ip -n far address add 10.7.0.2/24 dev far0; ip -n far link set far0 up
		rdma link add rxenear type rxe netdev near0`)
	t.Cleanup(func() {
		// Deleting a device waits for this process, which lets go only while a stack is open.
		r, err := reactor.New(reactor.Config{Provider: testenv.Provider()})
		bed.Must(t, err)
		shell(t, "rdma link delete rxenear; ip link delete near0; ip netns delete far")
		bed.Must(t, r.Shutdown(bed.Context(t)))
	})
	r, fastest := onAny(t), time.Hour
	// The emulated machine is noisy, and each port is a place that nothing is remembered of.
	for range 3 {
		server := process.New(t, "ip", "netns", "exec", "far", testenv.Example(t, "echo"), "server", "-provider", "iwarp", "-addr", ":0").Start()
		addr := fmt.Sprint("10.7.0.2:", portOf(server))
		for _, why := range []string{"ibv: no answer", "ibv: remembered"} {
			began := time.Now()
			c, err := conn.Dial(bed.Context(t), r, addr, conn.Config{NoRetry: true})
			took := time.Since(began)
			bed.Must(t, err)
			t.Logf("%s after %v: %v", c.Info().Provider, took, c.Info().Fallback)
			process.Contains(t, fmt.Sprint(c.Info().Fallback), why)
			if why == "ibv: no answer" {
				fastest = min(fastest, took)
			}
			bed.Must(t, c.Close())
		}
		stop(server)
	}
	if fastest < attemptDelay || fastest > time.Second {
		t.Errorf("the fastest fallback took %v", fastest)
	}
}

func TestABinaryEchoesWhereRDMACoreIsHidden(t *testing.T) {
	onceInGuest(t)
	hidden := func(args string) *process.Process {
		const hide = `for f in /usr/lib/*/lib{ibverbs,rdmacm}.so.1; do mount --bind /dev/null $f; done; unset LD_LIBRARY_PATH; exec "$@"`
		return process.New(t, "unshare", append([]string{"--mount", "bash", "-ec", hide, "-", testenv.Example(t, "echo")}, strings.Fields(args)...)...).Start()
	}
	hidden("server -provider ibv").Fails(1, "libibverbs1")
	server := hidden("server -provider any -addr " + onRoCE + ":0")
	client := hidden("client -provider any -n 20 -json -addr " + server.Listening())
	got := reportOf(t, client)
	if got.Provider != "iwarp" || !strings.Contains(got.Fallback, "libibverbs1") {
		t.Errorf("got %+v", got)
	}
	process.Contains(t, client.Err.String(), "fell back to iwarp")
	stop(server)
}

func TestAListenerUsesDevicesThatAppearLater(t *testing.T) {
	onceInGuest(t)
	const hide = `mount -t tmpfs none /dev/infiniband; exec "$@"`
	server := process.New(t, "unshare", "--mount", "sh", "-ec", hide, "-", testenv.Example(t, "echo"), "server", "-provider", "any", "-addr", ":0").Start()
	port := portOf(server)
	reportOf(t, echo(t, "client -provider iwarp -addr 127.0.0.1:%d -n 20 -json", port))
	shell(t, fmt.Sprintf("nsenter --target %d --mount --root umount /dev/infiniband", server.Cmd.Process.Pid))
	for i, driver := range []string{"rxe", "siw"} {
		shell(t, fmt.Sprintf("ip link add late%d type dummy; ip address add 10.8.%[1]d.1/24 dev late%[1]d; ip link set late%[1]d up; rdma link add %slate type %[2]s netdev late%[1]d", i, driver))
		// The client retries until the listener has noticed.
		reportOf(t, echo(t, "client -provider ibv -addr 10.8.%d.1:%d -n 20 -json", i, port))
		shell(t, fmt.Sprintf("rdma link delete %slate; ip link delete late%d", driver, i))
	}
	stop(server)
}

// The removal of a software device waits until every process has let go of it.
func TestADeviceThatComesAndGoesBetweenTwoScansIsReleased(t *testing.T) {
	onceInGuest(t)
	shell(t, "ip link add brief0 type dummy; ip link set brief0 up")
	r := onAny(t)
	for range 3 {
		shell(t, "rdma link add siwbrief type siw netdev brief0")
		_, err := r.Devices(bed.Context(t))
		bed.Must(t, err)
		shell(t, "rdma link delete siwbrief")
	}
	shell(t, "ip link delete brief0")
}

// page is the part of the status page that these tests read.
type page struct {
	Reactors []struct {
		Listeners []struct {
			Connections, Accepted, Refused int
			Providers                      string
		}
	}
	Connections []struct{ Provider, Fallback string }
}
