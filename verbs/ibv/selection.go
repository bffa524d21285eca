package ibv

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// The largest values of a Provider's settings.
const (
	MaxGIDIndex     = 255
	MaxServiceLevel = 15
)

// fullMember is the bit of a partition key that is not part of the partition's number.
const fullMember = 0x8000

// Validate says which settings are not valid on any machine. Check and Open call it.
func (p Provider) Validate() error {
	_, err := parseSelection(p.Devices)
	errs := []error{err}
	if p.GIDIndex != nil && (*p.GIDIndex < 0 || *p.GIDIndex > MaxGIDIndex) {
		errs = append(errs, fmt.Errorf("GIDIndex is %d; use 0 to %d", *p.GIDIndex, MaxGIDIndex))
	}
	if p.ServiceLevel != nil && (*p.ServiceLevel < 0 || *p.ServiceLevel > MaxServiceLevel) {
		errs = append(errs, fmt.Errorf("ServiceLevel is %d; use 0 to %d", *p.ServiceLevel, MaxServiceLevel))
	}
	if p.Partition == fullMember {
		errs = append(errs, fmt.Errorf("the Partition is %#x, which names none", p.Partition))
	}
	return errors.Join(errs...)
}

// selection is a parsed Provider.Devices.
type selection struct {
	entries  []portPattern
	excludes bool
}

// portPattern matches every port if its port is zero.
type portPattern struct {
	device string
	port   int
}

func parseSelection(list string) (selection, error) {
	var s selection
	list = strings.ToLower(strings.TrimSpace(list))
	if list == "" || list == "all" {
		list = "*"
	}
	list, s.excludes = strings.CutPrefix(list, "^")
	// NCCL marks whole names so.
	list = strings.TrimPrefix(list, "=")
	for entry := range strings.FieldsFuncSeq(list, func(r rune) bool { return strings.ContainsRune(",; \t\r\n", r) }) {
		pattern, err := parsePortPattern(entry)
		if err != nil {
			return s, err
		}
		s.entries = append(s.entries, pattern)
	}
	if len(s.entries) == 0 {
		return s, errors.New("the list of devices names none; write it as in mlx5_0,mlx5_1:1")
	}
	return s, nil
}

func parsePortPattern(entry string) (portPattern, error) {
	// `rdma link` puts a slash before the port.
	device, portText, hasPort := strings.Cut(strings.ReplaceAll(entry, "/", ":"), ":")
	_, err := path.Match(device, "")
	if err != nil || device == "" || strings.ContainsAny(device, "^=!\"'") {
		return portPattern{}, fmt.Errorf("%q is not a device; write the list as in mlx5_0,mlx5_1:1, or ^mlx5_2,mlx5_3 for all but those", entry)
	}
	if !hasPort {
		return portPattern{device: device}, nil
	}
	port, err := strconv.ParseUint(portText, 10, 8)
	if err != nil || port == 0 {
		return portPattern{}, fmt.Errorf("the port of the device %q is not a number from 1 to 255", entry)
	}
	return portPattern{device, int(port)}, nil
}

func (s selection) has(device string, port int) bool {
	return s.excludes != slices.ContainsFunc(s.entries, func(e portPattern) bool {
		matched, _ := path.Match(e.device, strings.ToLower(device))
		return matched && (e.port == 0 || e.port == port)
	})
}

// exclude marks the ports that Devices leaves out, and reports whether that is all of them.
func (p Provider) exclude(device string, ports []verbs.PortInfo) (all bool) {
	// Open has validated it.
	selected, _ := parseSelection(p.Devices)
	all = len(ports) > 0
	for i := range ports {
		port := &ports[i]
		port.Excluded = !selected.has(device, port.Number)
		if port.Excluded {
			port.Addrs = nil
		}
		all = all && port.Excluded
	}
	return all
}

func (p Provider) whyExcluded() string {
	return fmt.Sprintf("it is not among the devices to use, which are %q (see RDMAREACTOR_DEVICES)", p.Devices)
}

// checkPartition refuses a path whose key, which rdma_cm takes from the IPoIB
// interface, is not that of Partition.
func (p Provider) checkPartition(key uint16) error {
	if p.Partition == 0 || key|fullMember == p.Partition|fullMember {
		return nil
	}
	return fmt.Errorf("the address is in partition %#x, and the one to use is %#x (see RDMAREACTOR_PARTITION): %w",
		key, p.Partition, errors.ErrUnsupported)
}
