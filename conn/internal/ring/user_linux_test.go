//go:build netns

package ring

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
)

const socketVariable = "RDMAREACTOR_TEST_SOCKET"

// In a user namespace that maps one id, the overflow id stands for every user of the host.
func TestOverflowUserIsNeverTrusted(t *testing.T) {
	name := os.Getenv(socketVariable)
	if name != "" {
		printVerdict(t, name)
		return
	}
	ln, err := net.Listen("unix", fmt.Sprintf("%stest-%d", socketPrefix, os.Getpid()))
	if err != nil {
		t.Fatal(err)
	}
	defer ln.Close()
	for uid, want := range map[int]string{1000: "verdict: <nil>", overflowUID(): "stands for every user"} {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), socketVariable+"="+ln.Addr().String())
		child.SysProcAttr = &syscall.SysProcAttr{
			Cloneflags:  syscall.CLONE_NEWUSER,
			UidMappings: []syscall.SysProcIDMap{{ContainerID: uid, HostID: os.Geteuid(), Size: 1}},
		}
		output, err := child.CombinedOutput()
		if err != nil || !strings.Contains(string(output), want) {
			t.Errorf("as user %d: got %v and %q, want %q", uid, err, output, want)
		}
	}
}

func printVerdict(t *testing.T, socket string) {
	c, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: socket})
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	file, err := c.File()
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	fmt.Println("verdict:", checkUser(int(file.Fd()), []int{overflowUID()}))
}
