//go:build rdmavm && ibverbs

package ibv_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
)

const childVariable = "RDMAREACTOR_TEST_CHILD"

func inChild() bool { return os.Getenv(childVariable) != "" }

// runChild runs the test again in a new process, behind the given command.
func runChild(t *testing.T, command ...string) {
	t.Helper()
	only := "-test.run=^" + strings.ReplaceAll(t.Name(), "/", "$/^") + "$"
	child := exec.CommandContext(t.Context(), command[0], append(command[1:], os.Args[0], "-test.v", only)...)
	child.Env = append(os.Environ(), childVariable+"=1")
	output, err := child.CombinedOutput()
	t.Logf("%s", output)
	if err != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()) {
		t.Fatalf("the child process failed: %v", err)
	}
}

func TestAProgramStartsWithoutRDMACore(t *testing.T) {
	described := func() error {
		_, err := ibv.Devices()
		return err
	}
	if !inChild() {
		// Both the system's libraries and those in use must go.
		err := described()
		maps, readErr := os.ReadFile("/proc/self/maps")
		failure := errors.Join(err, readErr)
		if failure != nil {
			t.Fatal(failure)
		}
		inUse := regexp.MustCompile(`/\S*/lib(ibverbs|rdmacm)\.so\S*`).FindAllString(string(maps), -1)
		hide := "for f in " + strings.Join(inUse, " ") + " /usr/lib/*/lib{ibverbs,rdmacm}.so.1; do mount --bind /dev/null $f || exit; done"
		runChild(t, "unshare", "--mount", "bash", "-c", hide+`; exec "$@"`, "-")
		return
	}
	describeErr := described()
	if describeErr == nil || errors.Is(describeErr, verbs.ErrNoDevice) || !strings.Contains(describeErr.Error(), "libibverbs1") {
		t.Errorf("beside devices: %v", describeErr)
	}
	run(t, "mount -t tmpfs tmpfs /sys/class/infiniband")
	missing := described()
	if !errors.Is(missing, verbs.ErrNoDevice) || !strings.Contains(missing.Error(), "libibverbs1") {
		t.Errorf("without devices: %v", missing)
	}
	r, err := reactor.New(reactor.Config{})
	if err != nil {
		t.Fatalf("a reactor does not fall back to the embedded provider: %v", err)
	}
	_ = r.Close()
}

func TestAChangeOfUserEndsListenersAndIsNamed(t *testing.T) {
	if !inChild() {
		runChild(t, "env")
		return
	}
	r := bed.Reactor(t, reactor.Config{})
	p := bed.ConnectOn(t, r, r, conn.Config{}, conn.Config{})
	const nobody = 65534
	bed.Must(t, syscall.Setuid(nobody))
	bed.Receive(t, p.Listener.Done())
	_, listenErr := conn.Listen(r, testenv.HostPort(0), conn.Config{})
	for _, err := range []error{listenErr, bed.Receive(t, p.Server.Closed)} {
		if !errors.Is(err, syscall.EACCES) || !strings.Contains(err.Error(), "changed its user") {
			t.Errorf("got %v", err)
		}
	}
}

func TestTheDiscoveryThreadIsNotPinnedWithTheLoop(t *testing.T) {
	if !inChild() {
		runChild(t, "env")
		return
	}
	var ours, its unix.CPUSet
	bed.Must(t, unix.SchedGetaffinity(0, &ours))
	bed.Reactor(t, reactor.Config{CPUs: []int{0}})
	names, err := filepath.Glob("/proc/self/task/*/comm")
	bed.Must(t, err)
	for _, path := range names {
		name, _ := os.ReadFile(path)
		thread, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
		if string(name) == "rdma-discovery\n" {
			bed.Must(t, unix.SchedGetaffinity(thread, &its))
		}
	}
	if its != ours || ours.Count() < 2 {
		t.Errorf("the thread has %d of the process's %d CPUs", its.Count(), ours.Count())
	}
}
