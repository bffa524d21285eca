//go:build rdmavm && ibverbs

package ibv

import "unsafe"

// DeviceRecords returns where libibverbs keeps each device in memory.
func DeviceRecords() (addresses []uintptr) {
	devices, free := deviceList()
	defer free()
	for _, dev := range devices {
		addresses = append(addresses, uintptr(unsafe.Pointer(dev)))
	}
	return addresses
}
