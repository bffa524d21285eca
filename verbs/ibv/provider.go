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
	"slices"
	"strings"

	"github.com/rdmareactor/rdmareactor/internal/sysfs"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// ErrNotBuilt means that the program was built without this provider.
var ErrNotBuilt = errors.New("the ibv provider is not built in " +
	"(on Linux, install libibverbs-dev and librdmacm-dev, and build with cgo and -tags ibverbs)")

var errNoLibraries = errors.New("cannot load rdma-core 32 or later (install libibverbs1, librdmacm1 and " +
	"ibverbs-providers on Debian and Ubuntu, or libibverbs and librdmacm on Red Hat)")

// Provider is the rdma-core provider.
type Provider struct {
	// SkipSIW makes the kernel's software iWARP driver count as no device. A peer of siw
	// can read all registered memory and damage the kernel, and the embedded provider
	// speaks the same protocol.
	SkipSIW bool
	// Devices lists the devices and ports to use, as in "mlx5_0,mlx5_1:1". A name may
	// have the wildcards of path.Match, and a list that begins with ^ names those to
	// leave alone. Empty means all.
	Devices string
	// GIDIndex is the entry of a port's GID table that paired connections use, as in
	// new(3). Nil means the best one. rdma_cm always takes that of the IP address.
	GIDIndex *int
	// Partition is the key of the InfiniBand partition to use, with or without its
	// highest bit. rdma_cm takes the partition of the IPoIB interface, so its connections
	// in any other are refused. Zero means that one, or the port's first when pairing.
	Partition uint16
	// ServiceLevel is that of the packets which we send, from 0 to 15; on RoCE it is their
	// VLAN priority. Nil leaves it to the route.
	ServiceLevel *int
	// StrictOrdering ignores verbs.RelaxedOrdering, which makes a few machines slower.
	StrictOrdering bool
}

// Name returns "ibv". It may be called anywhere.
func (Provider) Name() string { return "ibv" }

// Open implements [verbs.Provider], and is called on the loop. Its error wraps
// [verbs.ErrNoDevice] exactly when the machine has no RDMA device, and
// [ErrNotBuilt] when the provider is not built in.
func (p Provider) Open(host verbs.Host, sink verbs.Sink) (verbs.Stack, error) {
	// Trying the devices first leaves nothing to undo if none will do.
	err := p.Check()
	if err != nil {
		return nil, err
	}
	return p.open(host, sink)
}

// Check says why Open would find no device that can carry a connection, or returns nil.
// It may be called anywhere, and can sleep in a driver.
func (p Provider) Check() error {
	err := p.Validate()
	if err != nil {
		return err
	}
	if p.SkipSIW && onlySIW() {
		return fmt.Errorf("%w but siw, and %s", verbs.ErrNoDevice, siwSkipped)
	}
	infos := p.describeFromSysfs()
	if len(infos) > 0 && load() == nil {
		err = checkUsable(infos, nil)
		if err != nil {
			return err
		}
	}
	return checkUsable(p.listDevices())
}

// checkUsable says why none of the listed devices can carry a connection.
func checkUsable(infos []verbs.DeviceInfo, listErr error) error {
	var reasons []string
	for _, info := range infos {
		switch {
		case info.Unusable != "":
			reasons = append(reasons, info.Name+": "+info.Unusable)
		case slices.ContainsFunc(info.Ports, func(port verbs.PortInfo) bool { return port.Active && !port.Excluded }):
			return nil
		default:
			reasons = append(reasons, info.Name+": every port is down (see `rdma link` and `ip link`)")
		}
	}
	if listErr != nil {
		return listErr
	}
	return noneUsable(errors.New(strings.Join(reasons, "; ")))
}

// onlySIW reports whether the machine has devices, and all of them are siw.
func onlySIW() bool {
	class := sysfs.Class(deviceClass)
	names := class.Devices()
	return len(names) > 0 && !slices.ContainsFunc(names, func(name string) bool { return !class.Device(name).SIW() })
}

// Devices describes the machine's devices, also those whose ports are down. If
// some cannot be opened, it returns the others with an error that says why. Its
// errors wrap [verbs.ErrNoDevice] and [ErrNotBuilt] as those of Open do. It may
// be called anywhere.
func Devices() ([]verbs.DeviceInfo, error) { return Provider{}.listDevices() }

// deviceClass lists the kernel's devices, whether or not we can use them.
var deviceClass = string(sysfs.System)

// noneUsable explains why no device can be used. Only a machine without any
// gives ErrNoDevice, which is no cause for a warning.
func noneUsable(cause error) error {
	names := sysfs.Class(deviceClass).Devices()
	if len(names) == 0 {
		absent := fmt.Errorf("%w in %s (load the adapter's driver, or make one with `rdma link add`)",
			verbs.ErrNoDevice, deviceClass)
		if errors.Is(cause, ErrNotBuilt) || errors.Is(cause, errNoLibraries) {
			return fmt.Errorf("%w, and there is %w", cause, absent)
		}
		return absent
	}
	return fmt.Errorf("cannot use RDMA device %s: %w", strings.Join(names, ", "), cause)
}
