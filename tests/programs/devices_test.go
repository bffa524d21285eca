//go:build linux

package programs

import (
	"cmp"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

var device = cmp.Or(testenv.Device(), "iwarp0")

func devices(t *testing.T, args ...string) *process.Process {
	t.Helper()
	return process.New(t, testenv.Example(t, "devices"), append([]string{"-provider", provider}, args...)...).Start()
}

func TestDevicesListsTheDevice(t *testing.T) {
	t.Parallel()
	process.Contains(t, devices(t).Succeeds(), device+" (", "port 1       active", testenv.Addr().String(), "QPs of depth", "has          SRQ", "will use the provider "+provider)
}

func TestDevicesShowsARoute(t *testing.T) {
	t.Parallel()
	process.Contains(t, devices(t, "-to", testenv.HostPort(7471)).Succeeds(),
		"device       "+device, "port         1", "source       "+testenv.Addr().String(), "path MTU     1024")
	devices(t, "-to", "nonsense").Fails(1, "malformed address", "HOST:PORT")
}
