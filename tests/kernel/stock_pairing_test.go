//go:build linux && rdmavm

package kernel

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

var host = testenv.Addr().String()

// pairings runs a test with each of our providers that reaches the device under
// test, on which the stock program runs.
func pairings(t *testing.T, test func(*testing.T, verbs.Provider)) {
	if !testenv.InGuest() {
		t.Fatal("this test runs only under tests/vm/run")
	}
	providers := map[string]verbs.Provider{"ibv": ibv.Provider{}}
	if testenv.OnSIW() {
		// ucmatose has the server send first. The delay lets siw finish reading our
		// reply, and is long because the guest is slow.
		providers["iwarp"] = iwarp.Provider{SendFirstAfter: time.Second}
		providers["peer-to-peer iwarp"] = iwarp.Provider{SendFirstAfter: time.Second, PeerToPeer: true}
	}
	for name, p := range providers {
		t.Run(name+" with "+testenv.Device(), func(t *testing.T) { test(t, p) })
	}
}

// stock prepares a stock program. Some send memory straight from malloc, which
// glibc is told to fill with mallocFill.
func stock(t *testing.T, format string, args ...any) *process.Process {
	words := strings.Fields(fmt.Sprintf(format, args...))
	return process.New(t, words[0], words[1:]...).Setenv("MALLOC_PERTURB_=" + strconv.Itoa(mallocFill^0xff))
}

const mallocFill = 0x5a

// lastPort counts from below the ephemeral range, since the guest is ours alone.
var lastPort = 20000

// stockServer starts a program, whose format takes the host and a port, and waits
// until the kernel shows it listening.
func stockServer(t *testing.T, format string, args ...any) (server *process.Process, port int) {
	t.Helper()
	lastPort++
	port = lastPort
	server = stock(t, format, append([]any{host, port}, args...)...).Start()
	bed.Until(t, "the stock server listens", func() bool {
		if server.Exited() {
			t.Fatal("the stock server has ended")
		}
		return listens(t, port)
	})
	return server, port
}

func listens(t *testing.T, port int) bool {
	if testenv.OnSIW() {
		// The connection manager says LISTEN before siw has its socket.
		sockets, err := os.ReadFile("/proc/net/tcp")
		bed.Must(t, err)
		return strings.Contains(string(sockets), fmt.Sprintf(":%04X 00000000:0000 0A", port))
	}
	ids, err := exec.Command("rdma", "resource", "show", "cm_id").Output()
	bed.Must(t, err)
	return regexp.MustCompile(fmt.Sprintf(`state LISTEN .*:%d\b`, port)).Match(ids)
}
