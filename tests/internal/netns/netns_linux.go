package netns

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

// insideVariable names the test that a process was started to run.
const insideVariable = "RDMAREACTOR_TEST_NETNS"

// Run runs body in a copy of this process that has a new network namespace, with
// only loopback, at an MTU of 1500. The copy runs t from its start, so whatever
// comes before Run happens twice.
func Run(t *testing.T, body func(*testing.T)) {
	t.Helper()
	if inside(t) {
		run(t, "ip link set lo up mtu 1500")
		body(t)
		return
	}
	self, err := os.Executable()
	bed.Must(t, err)
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	cmd := exec.CommandContext(t.Context(), self, "-test.v", "-test.run="+pattern, "-test.timeout="+flag.Lookup("test.timeout").Value.String())
	cmd.Env = append(os.Environ(), insideVariable+"="+t.Name(), "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	cmd.WaitDelay = time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	output, err := cmd.CombinedOutput()
	if err != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()+" ") {
		t.Fatalf("the test did not pass in its namespace (%v):\n%s", err, output)
	}
	for line := range strings.Lines(string(output)) {
		if strings.Contains(line, ".go:") {
			t.Log(strings.TrimSpace(line))
		}
	}
}

func inside(t testing.TB) bool {
	name := os.Getenv(insideVariable)
	return name != "" && strings.HasPrefix(t.Name()+"/", name+"/")
}

// run refuses to work outside Run, where it would change the machine's own network.
func run(t testing.TB, format string, args ...any) {
	t.Helper()
	if !inside(t) {
		t.Fatal("links can be changed only inside netns.Run")
	}
	words := strings.Fields(fmt.Sprintf(format, args...))
	output, err := exec.Command(words[0], words[1:]...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", words, err, output)
	}
}

// Limit slows loopback to a rate that both directions share, headers included.
// Connections made after it get equal shares, and lose no packet.
func Limit(t testing.TB, bitsPerSecond int) {
	t.Helper()
	// Reno without segmentation offload keeps about three packets of a connection in
	// the queue. With BBR or a queue that overflows, some starve for seconds.
	run(t, "ip link set lo gso_max_segs 1")
	bed.Must(t, os.WriteFile("/proc/sys/net/ipv4/tcp_congestion_control", []byte("reno"), 0))
	const packet = 1514
	run(t, "tc qdisc replace dev lo root tbf rate %dbit burst %d limit 64mb", bitsPerSecond, max(2*packet, bitsPerSecond/8/200))
}

// Cut makes loopback drop every packet, so that each peer looks dead to the other.
func Cut(t testing.TB) {
	t.Helper()
	run(t, "tc qdisc replace dev lo root pfifo limit 0")
}

// Mend undoes Cut.
func Mend(t testing.TB) {
	t.Helper()
	run(t, "tc qdisc delete dev lo root")
}

// The two ends of the link that NewHost makes.
const (
	NearAddr   = "192.168.77.1"
	NearDevice = "near0"
	FarAddr    = "192.168.77.2"
	FarDevice  = "far0"
)

// Host is a second namespace, joined to the test's by a veth pair.
type Host struct {
	t   testing.TB
	pid string
}

// NewHost makes the host, which lasts as long as the test. A test can have one.
func NewHost(t testing.TB) *Host {
	t.Helper()
	// The namespace lasts as long as a process in it, which ends with its input.
	holder := process.New(t, "cat")
	holder.Cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	_, err := holder.Cmd.StdinPipe()
	bed.Must(t, err)
	h := &Host{t, strconv.Itoa(holder.Start().Cmd.Process.Pid)}
	run(t, "ip link add name %s type veth peer name %s netns %s", NearDevice, FarDevice, h.pid)
	run(t, "ip address add %s/24 dev %s", NearAddr, NearDevice)
	run(t, "ip link set %s up", NearDevice)
	h.Command("ip", "address", "add", FarAddr+"/24", "dev", FarDevice).Start().Succeeds()
	h.Command("ip", "link", "set", FarDevice, "up").Start().Succeeds()
	h.Command("ip", "link", "set", "lo", "up").Start().Succeeds()
	bed.Until(t, "the link is up", func() bool {
		return strings.Contains(process.New(t, "ip", "link", "show", NearDevice).Start().Succeeds(), "state UP") &&
			strings.Contains(h.Command("ip", "link", "show", FarDevice).Start().Succeeds(), "state UP")
	})
	return h
}

// Command prepares a program that runs on the host.
func (h *Host) Command(path string, args ...string) *process.Process {
	return process.New(h.t, "nsenter", append([]string{"--target", h.pid, "--net", "--", path}, args...)...)
}
