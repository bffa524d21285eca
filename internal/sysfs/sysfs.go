// Package sysfs reads what Linux publishes about its RDMA devices, without opening them.
// A read can still sleep in a driver, so none belongs on a loop. What cannot be read is
// left out, as everything is on other systems.
package sysfs

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// Class is a folder with one entry for each device.
type Class string

// System has this machine's devices.
const System Class = "/sys/class/infiniband"

// Devices returns the names of the devices, sorted.
func (c Class) Devices() []string { return list(string(c)) }

// Device returns one by its name, whether or not it exists.
func (c Class) Device(name string) Device { return Device{filepath.Join(string(c), name)} }

// Device is one device's folder.
type Device struct{ folder string }

// NUMANode returns the node that the device is attached to, if it has one.
func (d Device) NUMANode() (node int, ok bool) {
	node, err := strconv.Atoi(read(d.folder, "device/numa_node"))
	return node, err == nil && node >= 0
}

// Driver names the kernel's driver of the hardware, such as mlx5_core.
func (d Device) Driver() string {
	target, err := os.Readlink(filepath.Join(d.folder, "device/driver"))
	if err != nil {
		return ""
	}
	return filepath.Base(target)
}

// SIW reports whether the device is the kernel's software iWARP.
func (d Device) SIW() bool {
	return strings.HasPrefix(read(d.folder, "node_desc"), "Software iWARP stack")
}

// NodeType is "CA" for InfiniBand and RoCE, and "RNIC" for iWARP.
func (d Device) NodeType() string { return named(read(d.folder, "node_type")) }

// Ports returns the numbers of the ports, sorted.
func (d Device) Ports() (numbers []int) {
	for _, name := range list(d.folder, "ports") {
		number, err := strconv.Atoi(name)
		if err == nil {
			numbers = append(numbers, number)
		}
	}
	slices.Sort(numbers)
	return numbers
}

// Port returns one by its number, whether or not it exists.
func (d Device) Port(number int) Port {
	return Port{filepath.Join(d.folder, "ports", strconv.Itoa(number))}
}

// Port is one port's folder.
type Port struct{ folder string }

// State is a word such as "ACTIVE" or "DOWN".
func (p Port) State() string { return named(read(p.folder, "state")) }

// LinkLayer is "InfiniBand" or "Ethernet".
func (p Port) LinkLayer() string { return read(p.folder, "link_layer") }

// HasGIDTable reports whether the port has room for any address.
func (p Port) HasGIDTable() bool {
	_, err := os.Stat(filepath.Join(p.folder, "gids/0"))
	return err == nil
}

// named takes the word from a value such as "4: ACTIVE".
func named(value string) string {
	_, word, _ := strings.Cut(value, ": ")
	return word
}

func read(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(text))
}

func list(path ...string) (names []string) {
	entries, _ := os.ReadDir(filepath.Join(path...))
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}
