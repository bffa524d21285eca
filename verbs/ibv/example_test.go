package ibv_test

import (
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
)

func ExampleDevices() {
	devices, err := ibv.Devices()
	if errors.Is(err, verbs.ErrNoDevice) {
		fmt.Println("this machine has no RDMA device")
	} else if err != nil {
		fmt.Println(err)
	}
	for _, device := range devices {
		fmt.Println(device.Name, device.Transport, device.Ports)
	}
}

func ExampleProvider() {
	var provider verbs.Provider = ibv.Provider{}
	fmt.Println(provider.Name())
	// Output: ibv
}
