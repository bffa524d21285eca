package ibv

import (
	"os"
	"strings"

	"github.com/rdmareactor/rdmareactor/internal/sysfs"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Why a device cannot carry reliable connections.
const (
	siwSkipped   = "siw is unsafe with peers that you do not trust, so only the provider ibv uses it"
	ownTransport = "it speaks neither InfiniBand, RoCE nor iWARP, and so has no reliable connections (use the provider iwarp)"
	roceOff      = "its Ethernet ports have no GID table, so RoCE is switched off (see enable_roce in `devlink dev param`)"
	unlocked     = "MLX5_SINGLE_THREADED=1 makes its driver abort a process that has several threads, as this one does (unset that variable)"
)

// describeFromSysfs describes the devices as far as sysfs tells whether they can be used. That spares
// opening them, which costs an adapter many commands to its firmware.
func (p Provider) describeFromSysfs() (infos []verbs.DeviceInfo) {
	class := sysfs.Class(deviceClass)
	for _, name := range class.Devices() {
		d, info := class.Device(name), verbs.DeviceInfo{Name: name}
		withoutRoCE := d.NodeType() == "CA"
		for _, number := range d.Ports() {
			port := d.Port(number)
			state := port.State()
			// What cannot be read is left for the device to tell.
			info.Ports = append(info.Ports, verbs.PortInfo{Number: number, Active: state == "ACTIVE" || state == ""})
			withoutRoCE = withoutRoCE && port.LinkLayer() == "Ethernet" && !port.HasGIDTable()
		}
		switch {
		case len(info.Ports) == 0:
			return nil
		case p.SkipSIW && d.SIW():
			info.Unusable = siwSkipped
		case p.exclude(name, info.Ports):
			info.Unusable = p.whyExcluded()
		case d.NodeType() == "unspecified":
			info.Unusable = ownTransport
		case withoutRoCE:
			info.Unusable = roceOff
		case lacksLocks(name):
			info.Unusable = unlocked
		}
		infos = append(infos, info)
	}
	return infos
}

// lacksLocks reports whether the device's library has been told to take no locks. A worker
// that destroys a QP needs that of the CQ, which the loop polls.
func lacksLocks(device string) bool {
	return os.Getenv("MLX5_SINGLE_THREADED") == "1" && strings.HasPrefix(sysfs.Class(deviceClass).Device(device).Driver(), "mlx5")
}
