//go:build linux

package programs

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

// impatient is the -timeout of a client whose server will never answer.
var impatient = fmt.Sprint(bed.Scale(3, 6), "s")

// words is a command line for the provider under test, with a timeout that a busy
// machine does not reach. Later flags override both.
func words(t *testing.T, form string, args ...string) []string {
	t.Helper()
	all := append([]string{testenv.Example(t, "cmd/rdmacheck")}, strings.Fields(form)...)
	return append(append(all, "-provider", provider, "-timeout", testenv.Patience.String()), args...)
}

func start(t *testing.T, words []string) *process.Process {
	t.Helper()
	return process.New(t, words[0], words[1:]...).Start()
}

func server(t *testing.T) (*process.Process, netip.AddrPort) {
	t.Helper()
	p := start(t, words(t, "server", "-addr", testenv.HostPort(0)))
	return p, netip.MustParseAddrPort(p.Listening())
}

func client(t *testing.T, addr any, args ...string) *process.Process {
	t.Helper()
	return start(t, words(t, "client", append([]string{"-addr", fmt.Sprint(addr)}, args...)...))
}

// fails wants exit status 1, and a table that ends in failure and has each phrase.
func fails(t *testing.T, p *process.Process, phrases ...string) {
	t.Helper()
	p.Fails(1, "rdmacheck: failed: ")
	process.Contains(t, p.Out.String(), append(phrases, "  FAIL  ")...)
}

// passes wants the JSON of a run in which everything that the device has was tried.
func passes(t *testing.T, p *process.Process) {
	t.Helper()
	var report struct {
		OK           bool
		Checks       []struct{ Section, Name, Status, Detail string }
		Measurements []struct {
			Name      string
			RDMA, TCP float64
		}
	}
	bed.Must(t, json.Unmarshal([]byte(p.Succeeds()), &report))
	got := map[string]string{}
	for _, c := range report.Checks {
		got[c.Section+": "+c.Name] = c.Status
	}
	want := map[string]string{"this host: provider": "ok", "server: provider": "ok"}
	for name := range strings.SplitSeq("route,connect,MTU,Write,Read,windows,atomics,connections,close,abort,messages,TCP,round trip,rate,bandwidth", ",") {
		want["between them: "+name] = "ok"
	}
	if testenv.OnSIW() {
		want["between them: windows"] = "skip"
	}
	if testenv.OnSIW() || provider == "iwarp" {
		want["between them: atomics"] = "skip"
	}
	if provider == "ibv" {
		for _, name := range []string{"device nodes", "port", "GID", "register"} {
			want["this host: "+name] = "ok"
		}
	}
	for name, status := range want {
		if got[name] != status {
			t.Errorf("%s is %q, want %s", name, got[name], status)
		}
	}
	if !report.OK || len(report.Measurements) != 6 {
		t.Errorf("ok is %v, with %d measurements", report.OK, len(report.Measurements))
	}
	for _, m := range report.Measurements {
		if m.RDMA <= 0 || m.TCP <= 0 {
			t.Errorf("nothing was measured: %+v", m)
		}
	}
}

func TestServerOutlivesAKilledClientAndPasses(t *testing.T) {
	t.Parallel()
	s, addr := server(t)
	killed := client(t, addr)
	killed.Await(&killed.Err, "checking Read")
	killed.Signal(syscall.SIGKILL)
	passes(t, client(t, fmt.Sprintf(" %v ", addr), "-quick", "-json"))
	stop(s)
	process.Contains(t, s.Out.String(), "16 MiB of scratch memory", "checked by "+addr.Addr().String())
}

func TestWrongPort(t *testing.T) {
	t.Parallel()
	addr := netip.AddrPortFrom(testenv.Addr(), 1)
	fails(t, client(t, addr), "nothing listens on port 1;", "rdmacheck server -addr "+addr.String())
}

func TestSilentPeer(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	s, addr := server(t)
	s.Signal(syscall.SIGSTOP)
	fails(t, client(t, addr, "-timeout", impatient), "no rdmacheck server answers", "12 checks were not run")
}

func TestServerLostHalfWay(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			s, addr := server(t)
			// The measurements alone keep this client busy for eight seconds.
			c := client(t, addr, "-timeout", impatient)
			c.Await(&c.Err, "checking Read")
			s.Signal(signal)
			fails(t, c, "ok    connect", "the server has gone or is cut off", "checks were not run")
		})
	}
}
