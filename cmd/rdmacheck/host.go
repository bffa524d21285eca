package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/hostcheck"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// host is this machine with its provider open.
type host struct {
	settings
	hostcheck.Host
	r       *reactor.Reactor
	devices []verbs.DeviceInfo
	rows    []row
}

// openHost checks this machine and starts a reactor. The host's rows tell why if
// that fails. What the host checks find is only a warning, because a machine may
// have ports that nobody uses; the checks that follow fail if it matters.
func openHost(ctx context.Context, s settings) (h *host, ok bool) {
	// The calls to the driver take no context, and one that hangs is left behind.
	opened := make(chan *host, 1)
	ctx, cancel := s.within(ctx, 0)
	defer cancel()
	go func() {
		h := &host{settings: s}
		h.open(ctx)
		opened <- h
	}()
	select {
	case h = <-opened:
		return h, h.r != nil
	case <-ctx.Done():
		failure := row{Name: "provider", Status: statusFail, Detail: "opening the devices: " + context.Cause(ctx).Error()}
		if errors.Is(context.Cause(ctx), errNoAnswer) {
			failure.Advice = "look for the driver's errors with `dmesg`; on a slow machine, raise -timeout"
		}
		return &host{settings: s, rows: []row{system(), failure}}, false
	}
}

// inspect leaves the kernel's devices alone if the embedded provider was asked for.
func (s settings) inspect() (found hostcheck.Host, rows []row) {
	rows = []row{system()}
	if s.reactor.Provider != (iwarp.Provider{}) {
		found = hostcheck.Inspect()
		for _, f := range found.Findings() {
			rows = append(rows, findingRow(f, statusWarn))
		}
	}
	return found, rows
}

func (h *host) open(ctx context.Context) {
	h.Host, h.rows = h.inspect()
	// Shared memory would carry a local peer's messages in place of the device.
	h.reactor.SharedMemory = reactor.SharedMemoryOff
	r, err := reactor.New(h.reactor)
	if err == nil {
		h.devices, err = r.Devices(ctx)
		if err != nil {
			_ = r.Close()
		}
	}
	if err != nil {
		failure := row{Name: "provider", Status: statusFail, Detail: h.Explain(err).Error()}
		if slices.ContainsFunc(h.rows, func(x row) bool { return x.Status == statusWarn }) {
			failure.Advice = "follow the advice above, or give both ends -provider iwarp, which needs no device"
		}
		h.rows = append(h.rows, failure)
		return
	}
	h.r = r
	h.rows = append(h.rows, h.providerRows(h.devices)...)
	if h.embedded() {
		return
	}
	registered := h.checkRegister(ctx)
	h.rows = append(h.rows, registered)
	if registered.Status == statusFail {
		_ = h.close()
		h.r = nil
	}
}

// minLocked is the pool's first slab and the scratch memory.
const minLocked = 1<<20 + scratchSize

// checkRegister tries the locked-memory limit, which some users and devices are
// exempt from. Each device counts the region again, and so gets only its share.
func (h *host) checkRegister(ctx context.Context) row {
	probe, err := conn.Register(make([]byte, minLocked/max(1, len(h.devices))), conn.LocalWrite)
	if err == nil {
		err = errors.Join(probe.Pin(ctx, h.r), probe.Release(ctx))
	}
	switch {
	case errors.Is(err, verbs.ErrLockedMemory):
		return row{Name: "register", Status: statusFail, Detail: err.Error(), Advice: h.RaiseLimit()}
	case err != nil:
		// The device may be one that the checks do not use.
		return row{Name: "register", Status: statusWarn, Detail: err.Error(), Advice: adviceReport}
	}
	return row{Name: "register", Status: statusOK, Detail: "memory can be registered with every device that can be reached"}
}

func (h *host) providerRows(devices []verbs.DeviceInfo) []row {
	rows := []row{{Name: "provider", Status: statusOK, Detail: h.r.Provider()}}
	if h.embedded() {
		rows[0].Detail += ", with only the embedded device, which runs over TCP and uses no adapter"
	}
	if h.reactor.TypeOfService != 0 {
		rows[0].Detail += fmt.Sprintf(", traffic class %d (DSCP %d)", h.reactor.TypeOfService, h.reactor.TypeOfService/4)
	}
	// Devices that claim the same share a row.
	alike := map[verbs.Capabilities][]string{}
	for _, d := range devices {
		if d.Unusable == "" {
			alike[d.Capabilities] = append(alike[d.Capabilities], d.Name)
		}
	}
	for _, d := range devices {
		names := alike[d.Capabilities]
		if len(names) > 0 && names[0] == d.Name {
			has, _ := hostcheck.Capabilities(d.Capabilities)
			detail := strings.Join(names, ", ") + ": " + strings.Join(append([]string{"Send, Read, Write"}, has...), ", ")
			if d.Capabilities.ReadNeedsRemoteWrite {
				detail += "; " + hostcheck.SinkNeedsRemoteWrite
			}
			rows = append(rows, row{Name: "claims", Status: statusOK, Detail: detail})
		}
	}
	return rows
}

// embedded reports whether the embedded provider is all that can carry a connection.
func (h *host) embedded() bool {
	return !slices.ContainsFunc(h.devices, func(d verbs.DeviceInfo) bool { return d.Unusable == "" && !d.Capabilities.InProcess })
}

func (h *host) inProcess(device string) bool {
	return slices.ContainsFunc(h.devices, func(d verbs.DeviceInfo) bool { return d.Name == device && d.Capabilities.InProcess })
}

// close waits until the reactor has released everything, even after a signal.
func (h *host) close() error {
	ctx, cancel := h.within(context.Background(), 0)
	defer cancel()
	if h.r.Shutdown(ctx) != nil {
		return fmt.Errorf("releasing the devices: %w", context.Cause(ctx))
	}
	return nil
}

func system() row {
	release := "of an unknown version"
	build, ok := debug.ReadBuildInfo()
	if ok {
		release = build.Main.Version
	}
	return row{Name: "system", Status: statusOK, Detail: fmt.Sprintf("%s/%s %s, %d CPUs, rdmacheck %s, %s",
		runtime.GOOS, runtime.GOARCH, hostcheck.Kernel(), runtime.NumCPU(), release, runtime.Version())}
}

func findingRow(f hostcheck.Finding, ifProblem status) row {
	x := row{Name: string(f.Topic), Status: statusOK, Detail: f.Fact, Advice: f.Advice}
	if f.Advice != "" {
		x.Status = ifProblem
	}
	return x
}

// endpoint is the port by which one end reaches the other, and what the other end
// has to know about it.
type endpoint struct {
	Device    string
	Port      int
	Transport verbs.Transport
	// MTU is the port's, and InterfaceMTU that of its network interface.
	MTU, InterfaceMTU int
	Windows           bool `json:",omitzero"`
	SendInvalidate    bool `json:",omitzero"`
	Atomics           bool `json:",omitzero"`
	WindowSize        int  `json:",omitzero"`
	// LockedMemory is the limit that applies to the device.
	LockedMemory uint64
}

func (e endpoint) String() string {
	return fmt.Sprintf("%s port %d (%s)", printable(e.Device, maxName), e.Port, printable(string(e.Transport), maxName))
}

// endpoint describes a port that has the address local. Where a connection has
// told them, a device's name and a port's number say which.
func (h *host) endpoint(devices []verbs.DeviceInfo, local netip.Addr, device string, port int) (e endpoint) {
	for _, d := range devices {
		for _, p := range d.Ports {
			has := slices.ContainsFunc(p.Addrs, func(a netip.Addr) bool { return a.WithZone("") == local.Unmap().WithZone("") })
			if d.Name == device && p.Number == port || device == "" && has && d.Unusable == "" {
				ifc, _ := hostcheck.InterfaceFor(local)
				c := d.Capabilities
				e = endpoint{d.Name, p.Number, d.Transport, p.MTU, ifc.MTU, c.Windows, c.SendInvalidate, c.Atomics, d.Limits.WindowSize, h.LockedMemory}
				if c.InProcess {
					e.LockedMemory = hostcheck.Unlimited
				}
				return e
			}
		}
	}
	return e
}
