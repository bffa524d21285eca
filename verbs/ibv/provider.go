// Package ibv is the provider for the kernel's RDMA devices: InfiniBand, RoCE
// and iWARP adapters, Soft-RoCE and siw. It calls rdma-core's libibverbs and
// librdmacm through cgo, so it is built only with -tags ibverbs; without the
// tag the package compiles and Open says what is missing. The libraries are
// loaded at the first use, so a program built with the tag starts without them.
//
// Each loop opens its own context on a device. So it has its own doorbells and
// gets its own asynchronous events, whatever other loops and libraries in the
// process do.
//
// RDMA devices have no loopback address. A listener on one therefore listens on
// every device and refuses requests from other machines, and a dial to one goes
// to this machine's first active device. A datagram endpoint cannot be bound to
// one, because nothing would keep other machines from reaching it.
//
// A port scan can make siw drop a listener's TCP socket. The embedded provider then
// takes its place within about 2 s, and requests come on that provider's device.
// The kernel cannot destroy such an ID safely, so after Close its RDMA port stays
// taken until the process exits.
//
// Deleting a Soft-RoCE or siw device waits until every process has let go of
// it. librdmacm lets go only while a stack is open, and never of the machine's
// last device.
//
// The provider keeps one sleeping C thread for the life of the process. Older
// librdmacm deadlocks once devices have come and gone, unless a single thread
// has met them all first.
package ibv

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// ErrNotBuilt means that the program was built without this provider.
var ErrNotBuilt = errors.New("the ibv provider is not built in " +
	"(on Linux, install libibverbs-dev and librdmacm-dev, and build with cgo and -tags ibverbs)")

var errNoLibraries = errors.New("cannot load rdma-core 32 or later (install libibverbs1, librdmacm1 and " +
	"ibverbs-providers on Debian and Ubuntu, or libibverbs and librdmacm on Red Hat)")

// Provider is the rdma-core provider.
type Provider struct{}

// Name returns "ibv". It may be called anywhere.
func (Provider) Name() string { return "ibv" }

// Open implements [verbs.Provider], and is called on the loop. Its error wraps
// [verbs.ErrNoDevice] exactly when the machine has no RDMA device, and
// [ErrNotBuilt] when the provider is not built in.
func (Provider) Open(host verbs.Host, sink verbs.Sink) (verbs.Stack, error) {
	return open(host, sink)
}

// Devices describes the machine's devices, also those whose ports are down. If
// some cannot be opened, it returns the others with an error that says why. Its
// errors wrap [verbs.ErrNoDevice] and [ErrNotBuilt] as those of Open do. It may
// be called anywhere.
func Devices() ([]verbs.DeviceInfo, error) { return listDevices() }

// deviceClass lists the kernel's devices, whether or not we can use them.
var deviceClass = "/sys/class/infiniband"

// noneUsable explains why no device can be used. Only a machine without any
// gives ErrNoDevice, on which callers fall back to another provider.
func noneUsable(cause error) error {
	entries, _ := os.ReadDir(deviceClass)
	if len(entries) == 0 {
		absent := fmt.Errorf("%w in %s (load the adapter's driver, or make one with `rdma link add`)",
			verbs.ErrNoDevice, deviceClass)
		if errors.Is(cause, ErrNotBuilt) || errors.Is(cause, errNoLibraries) {
			return fmt.Errorf("%w, and there is %w", cause, absent)
		}
		return absent
	}
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return fmt.Errorf("cannot use RDMA device %s: %w", strings.Join(names, ", "), cause)
}
